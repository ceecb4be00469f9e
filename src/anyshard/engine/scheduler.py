"""Decides which requests take part in each step, and gives them pages of the cache.

The prompts of one call start in order, once there are pages for them, and calls take turns: the one with the fewest
running requests goes next. If places or pages run out, the youngest request of the call that has the most gives up its
own, and waits to compute them again.
"""

import itertools
import math
from collections import Counter, OrderedDict, deque
from typing import NamedTuple
from weakref import WeakValueDictionary

from anyshard.decoder import PAGE_TOKENS, count_pages
from anyshard.engine.pages import Page, PagePool, Prefix, find_prefix
from anyshard.engine.request import Request, Work
from anyshard.planning.costs import STAGED_STEP_TOKENS, STEP_TOKENS

MAX_RUNNING = 256
# A step holds up the answers that are being read, so it then takes fewer tokens of prompts.
_STEP_TOKENS_WHILE_STREAMING = 128
# What a token counts for if its logits are wanted. For a whole step, those could take half a gigabyte.
_SCORED_TOKEN_COST = 4
# The least that a prompt counts for, in tokens, where it takes a pass through the model to itself.
_PASS_COST = 64


class Limits(NamedTuple):
    """What a model and its cache allow."""

    pages: int
    reuses_prefixes: bool
    batches: bool  # whether requests can share a pass through the model
    chunks_prefill: bool
    stages: int  # this many steps can be under way at once
    long_after: int  # a sequence of more tokens has other RoPE frequencies, for its earlier tokens too


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits, self._pool = limits, PagePool(limits.pages)
        # A tree of prefixes for each cache key and set of RoPE frequencies. Only its pages keep a root alive.
        self._roots: WeakValueDictionary[object, Page] = WeakValueDictionary()
        self._waiting: OrderedDict[int, OrderedDict[Request, None]] = OrderedDict()  # by call
        self._running: dict[Request, int] = {}  # the oldest first, with the step in which each last decoded
        self._running_by_call: Counter[int] = Counter()
        self._steps = 0
        # The ranks must hear of these before the next step: pages to copy, and requests that have lost theirs.
        self.copies: list[tuple[int, int]] = []
        self.dropped: list[int] = []

    @property
    def is_idle(self) -> bool:
        return not self._waiting and not self._running

    def add(self, request: Request) -> None:
        self._waiting.setdefault(request.call, OrderedDict())[request] = None

    def remove(self, request: Request) -> None:
        if request in self._running:
            self._release(request)
        else:
            self._stop_waiting(request)

    def _stop_waiting(self, request: Request) -> None:
        del self._waiting[request.call][request]
        if not self._waiting[request.call]:
            del self._waiting[request.call]

    def schedule(self) -> list[Work]:
        """The next step: a token of each answer, and then prompts, up to a budget of tokens."""
        self._steps += 1
        self._make_room_for_running()
        self._make_room_for_next()
        is_streaming = any(request.streams and request.is_decoding for request in self._running)
        budget = STEP_TOKENS if self.limits.stages == 1 else STAGED_STEP_TOKENS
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
            if self.limits.chunks_prefill:
                # torch's sums depend on a chunk's size, so there it must not depend on the other requests.
                count = min(count, math.ceil((budget if self.limits.batches else STEP_TOKENS) / cost))
            batch.append(self._work(request, count))
            budget -= count * cost if self.limits.batches else max(count * cost, _PASS_COST)
        return batch

    def _next_to_decode(self) -> list[Request]:
        decoding = [request for request in self._running if request.is_decoding]
        ready = [request for request in decoding if not request.under_way]
        if self.limits.batches:  # they are spread evenly over the stages, so that every stage has a step to work on
            return ready[: math.ceil(len(decoding) / self.limits.stages)]
        # Each takes a pass through the model, so a call gets only a few in a step.
        chosen, counts = [], Counter[int]()
        for request in sorted(ready, key=self._running.__getitem__):
            if counts[request.call] < self.limits.stages:
                counts[request.call] += 1
                self._running[request] = self._steps
                chosen.append(request)
        return chosen

    def _work(self, request: Request, count: int) -> Work:
        request.under_way.append(Work(request, request.scheduled, count))
        return request.under_way[-1]

    def room_for_draft_tokens(self, request: Request, wanted: int) -> int:
        """Makes room for up to this many draft tokens after a request's tokens, and returns how many fit."""
        length = len(request.tokens)
        longest = request.max_length - 1 if request.is_long else min(request.max_length - 1, self.limits.long_after)
        longest = min(longest, (len(request.pages) + self._pool.available) * PAGE_TOKENS)
        count = max(0, min(wanted, longest - length))
        self._allocate(request, length + count)
        return count

    def keep_full_pages(self, request: Request) -> None:
        """Lets other requests use those of its pages that are complete."""
        self._keep(request, request.complete // PAGE_TOKENS)

    def _keep(self, request: Request, pages: int) -> None:
        """Puts a request's first pages into the tree of prefixes."""
        if not self.limits.reuses_prefixes:
            return
        for index in range(request.kept_pages, pages):
            parent, start = request.pages[index - 1] if index else self._root_of(request), index * PAGE_TOKENS
            tokens = tuple(request.tokens[start : min(request.complete, start + PAGE_TOKENS)])
            cuts = [cut for cut in range(1, len(tokens)) if request.can_cut_at(start + cut)]
            request.pages[index] = self._pool.keep(request.pages[index], parent, tokens, cuts)
            request.kept_pages += 1

    def _root_of(self, request: Request) -> Page:
        return self._roots.setdefault((request.cache_key, request.is_long), Page(-1))

    def _make_room_for_running(self) -> None:
        for request in [each for each in self._running if each.is_long != self._is_long(each)]:
            self._preempt(request)
        for request in list(self._running):
            while request.pages and count_pages(len(request.tokens)) - len(request.pages) > self._pool.available:
                self._preempt(self._youngest_of_the_largest_call())
            if request.pages:
                self._allocate(request, len(request.tokens))

    def _make_room_for_next(self) -> None:
        """A call that waits takes room from those that would still have as many running."""
        while self._running and (request := self._next_to_start()):
            victim, counts = self._youngest_of_the_largest_call(), self._running_by_call
            if counts[victim.call] < counts[request.call] + 2 or self._has_room(request, self._prefix_of(request)):
                return
            self._preempt(victim)

    def _youngest_of_the_largest_call(self) -> Request:
        return max(reversed(self._running), key=lambda request: self._running_by_call[request.call])

    def _next_to_start(self) -> Request | None:
        # Only so many calls have a running request, so the search need not go further.
        calls = itertools.islice(self._waiting, len(self._running_by_call) + 1)
        call = min(calls, key=self._running_by_call.__getitem__, default=None)
        return None if call is None else next(iter(self._waiting[call]))

    def _prefix_of(self, request: Request) -> Prefix:
        request.is_long = self._is_long(request)
        return find_prefix(self._root_of(request), request.tokens, request.first_output)

    def _has_room(self, request: Request, prefix: Prefix) -> bool:
        needed = count_pages(len(request.tokens)) - sum(page.users > 0 for page in prefix.pages)
        # Each running request gets a page to grow into, or this one might be preempted at once.
        return len(self._running) < MAX_RUNNING and needed + len(self._running) <= self._pool.available

    def _admit(self, most_new_tokens: float = math.inf) -> Request | None:
        """Starts the next request that waits, if there is room for it."""
        if not (request := self._next_to_start()):
            return None
        prefix = self._prefix_of(request)
        if len(request.tokens) - prefix.tokens > most_new_tokens or not self._has_room(request, prefix):
            return None
        self._take_prefix(request, prefix)
        if request.reused is None:
            request.reused = prefix.tokens
        self._stop_waiting(request)
        self._running[request] = 0
        self._running_by_call[request.call] += 1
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
        return len(request.tokens) > self.limits.long_after

    def _allocate(self, request: Request, tokens: int) -> None:
        request.pages += [self._pool.allocate() for _ in range(count_pages(tokens) - len(request.pages))]

    def _preempt(self, request: Request) -> None:
        self._release(request)
        self.add(request)
        self._waiting[request.call].move_to_end(request, last=False)
        self._waiting.move_to_end(request.call, last=False)

    def _release(self, request: Request) -> None:
        if not isinstance(request.outcome, Exception):  # or its last step may not have filled its pages
            self._keep(request, count_pages(request.complete))
        self._pool.release(request.pages)
        request.pages, request.under_way = [], []
        del self._running[request]
        self._running_by_call[request.call] -= 1
        if not self._running_by_call[request.call]:
            del self._running_by_call[request.call]
        self.dropped.append(request.id)
