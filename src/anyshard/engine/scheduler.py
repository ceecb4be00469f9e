"""Decides which requests take part in each step, and gives them pages of the cache.

Requests start in order of arrival, once there are pages for their prompts. If the pages run out later, the youngest
request gives up its own, and waits to compute them again.
"""

import math
from collections import deque
from typing import NamedTuple

from anyshard.decoder import PAGE_TOKENS, count_pages
from anyshard.engine.pages import Page, PagePool, Prefix, find_prefix
from anyshard.engine.request import Request, Work
from anyshard.planning.costs import STAGED_STEP_TOKENS, STEP_TOKENS

MAX_RUNNING = 256
# A step holds up the answers that are being read, so it then takes fewer tokens of prompts.
_STEP_TOKENS_WHILE_STREAMING = 128
# What a token counts for if its logits are wanted. For a whole step, those could take half a gigabyte.
_SCORED_TOKEN_COST = 4


class Limits(NamedTuple):
    """What a model and its cache allow."""

    pages: int
    reuses_prefixes: bool
    chunks_prompts: bool
    stages: int  # this many steps can be under way at once
    long_after: int  # a sequence of more tokens has other rotary frequencies, for its earlier tokens too


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self._limits, self._pool = limits, PagePool(limits.pages)
        self._roots = {is_long: Page(-1) for is_long in (False, True)}  # a tree of prefixes for each
        self._waiting: deque[Request] = deque()
        self._running: list[Request] = []
        # The ranks must hear of these before the next step: pages to copy, and requests that have lost theirs.
        self.copies: list[tuple[int, int]] = []
        self.dropped: list[int] = []

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def remove(self, request: Request) -> None:
        if request in self._running:
            self._release(request)
        else:
            self._waiting.remove(request)

    def schedule(self) -> list[Work]:
        """The next step: a token of each answer, and then prompts, up to a budget of tokens."""
        self._make_room_for_running()
        is_streaming = any(request.streams and request.is_decoding for request in self._running)
        budget = STEP_TOKENS if self._limits.stages == 1 else STAGED_STEP_TOKENS
        if is_streaming:
            budget = min(budget, _STEP_TOKENS_WHILE_STREAMING)
        batch = [self._work(request, 1) for request in self._next_to_decode()]
        in_prompt = deque(each for each in self._running if not each.is_decoding and each.scheduled < len(each.tokens))
        # A short prompt need not wait until a long one has been read.
        if in_prompt and (short := self._admit(most_new_tokens=budget // 2)):
            in_prompt.appendleft(short)
        while budget > 0 and (request := in_prompt.popleft() if in_prompt else self._admit()):
            count = len(request.tokens) - request.scheduled
            cost = _SCORED_TOKEN_COST if request.is_scoring_prompt else 1
            chunk = min(count, math.ceil(budget / cost))
            batch.append(self._work(request, chunk if self._limits.chunks_prompts else count))
            budget -= count * cost
        return batch

    def _next_to_decode(self) -> list[Request]:
        """Requests are spread evenly over as many steps as there are stages, so that every stage has one to work on."""
        decoding = [request for request in self._running if request.is_decoding]
        most = math.ceil(len(decoding) / self._limits.stages) if self._limits.chunks_prompts else len(decoding)
        return [request for request in decoding if not request.under_way][:most]

    def _work(self, request: Request, count: int) -> Work:
        request.under_way.append(Work(request, request.scheduled, count))
        return request.under_way[-1]

    def room_for_guesses(self, request: Request, wanted: int) -> int:
        """Makes room for up to this many guesses after a request's tokens, and returns how many fit."""
        length = len(request.tokens)
        longest = request.max_length - 1 if request.is_long else min(request.max_length - 1, self._limits.long_after)
        longest = min(longest, (len(request.pages) + self._pool.available) * PAGE_TOKENS)
        count = max(0, min(wanted, longest - length))
        self._allocate(request, length + count)
        return count

    def keep_full_pages(self, request: Request) -> None:
        """Lets other requests use those of its pages that are complete."""
        self._keep(request, request.complete // PAGE_TOKENS)

    def _keep(self, request: Request, pages: int) -> None:
        """Puts a request's first pages into the tree of prefixes."""
        if not self._limits.reuses_prefixes:
            return
        for index in range(request.kept_pages, pages):
            parent = request.pages[index - 1] if index else self._roots[request.is_long]
            tokens = request.tokens[index * PAGE_TOKENS : min(request.complete, (index + 1) * PAGE_TOKENS)]
            request.pages[index] = self._pool.keep(request.pages[index], parent, tuple(tokens))
            request.kept_pages += 1

    def _make_room_for_running(self) -> None:
        for request in [each for each in self._running if each.is_long != self._is_long(each)]:
            self._preempt(request)
        for request in list(self._running):
            while request.pages and count_pages(len(request.tokens)) - len(request.pages) > self._pool.available:
                self._preempt(self._running[-1])
            if request.pages:
                self._allocate(request, len(request.tokens))

    def _admit(self, most_new_tokens: float = math.inf) -> Request | None:
        """Starts the next request that waits, if there is room for it."""
        if not self._waiting or len(self._running) == MAX_RUNNING:
            return None
        request = self._waiting[0]
        request.is_long = self._is_long(request)
        prefix = find_prefix(self._roots[request.is_long], request.tokens[: request.first_output])
        if len(request.tokens) - prefix.tokens > most_new_tokens:
            return None
        needed = count_pages(len(request.tokens)) - sum(page.users > 0 for page in prefix.pages)
        # Each running request gets a page to grow into, or this one might be preempted at once.
        if needed + len(self._running) > self._pool.available:
            return None
        self._take_prefix(request, prefix)
        if request.reused is None:
            request.reused = prefix.tokens
        self._running.append(self._waiting.popleft())
        return request

    def _take_prefix(self, request: Request, prefix: Prefix) -> None:
        request.pages = [self._pool.use(page) for page in prefix.pages]
        request.kept_pages = len(prefix.pages)
        request.cached, request.draft_lag = prefix.tokens, 0
        partial = prefix.partial_page
        # A conversation goes on where it ended. Nothing is lost by writing on in that page, so it needs no copy.
        if partial and len(partial.tokens) == prefix.tokens % PAGE_TOKENS and partial.users == 0:
            request.pages.append(self._pool.reopen(partial))
        elif partial:
            request.pages.append(self._pool.allocate())
            self.copies.append((partial.number, request.pages[-1].number))
        self._allocate(request, len(request.tokens))

    def _is_long(self, request: Request) -> bool:
        return len(request.tokens) > self._limits.long_after

    def _allocate(self, request: Request, tokens: int) -> None:
        request.pages += [self._pool.allocate() for _ in range(count_pages(tokens) - len(request.pages))]

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self._waiting.appendleft(request)

    def _release(self, request: Request) -> None:
        if not isinstance(request.outcome, Exception):  # or its last step may not have filled its pages
            self._keep(request, count_pages(request.complete))
        self._pool.release(request.pages)
        request.pages, request.under_way = [], []
        self._running.remove(request)
        self.dropped.append(request.id)
