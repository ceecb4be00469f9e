"""The engine's loop: take commands, schedule, run, choose tokens, report."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from queue import Empty, SimpleQueue

import numpy as np

from anyshard.backends.protocol import SequenceInput
from anyshard.chat.grammars import Grammars
from anyshard.chat.prompts import PromptEncoder
from anyshard.decoder import PAGE_TOKENS
from anyshard.engine.commands import Cancel, Command, Prompt, Update
from anyshard.engine.executor import Executor, StepFailed
from anyshard.engine.rank_messages import CacheUpdates
from anyshard.engine.request import Request, Work
from anyshard.engine.scheduler import Limits, Scheduler
from anyshard.engine.settings import Settings
from anyshard.engine.speculation import DraftModelProposer, NgramProposer, Proposer
from anyshard.system import environment

_MOST_IDLE_SECONDS = 5.0


class Engine:
    """Holds the requests and their tokens. Recomputing the KV cache gives identical values, so executors may change."""

    def __init__(self, settings: Settings, encoder: PromptEncoder, grammars: Grammars) -> None:
        self._settings, self._encoder, self._grammars = settings, encoder, grammars
        self._requests: dict[int, Request] = {}

    def serve(self, executor: Executor, commands: SimpleQueue[Command], report: Callable[[list[Update]], None]) -> None:
        """Works until it is told to stop, or the executor fails. Another call goes on with the unfinished requests."""
        with executor.running():
            self._attach(executor)
            while True:
                changed: list[Request] = []
                for command in self._take(commands):
                    if command is None:
                        return
                    if isinstance(command, Cancel):
                        changed += self._cancel(command.id)
                    else:
                        self._add(command)
                if not changed and not self._is_idle:
                    changed = self.step()
                if updates := [update for request in changed if (update := request.update())]:
                    report(updates)

    def _attach(self, executor: Executor) -> None:
        info, (batches, pages_cache, chunks_prefill, long_after) = executor.info, executor.info.abilities
        if any(request.max_length > info.longest for request in self._requests.values()):
            raise ValueError(f"a request is longer than the {info.longest} tokens that these ranks hold")
        pages, reuses_prefixes = info.cache_tokens // PAGE_TOKENS, pages_cache and self._settings.prefix_reuse
        self._executor, self._under_way = executor, deque[tuple[list[Work], list[int]]]()
        self._scheduler = Scheduler(
            Limits(pages, reuses_prefixes, batches, chunks_prefill, len(info.arrangement), long_after)
        )
        self._proposer = NgramProposer() if pages_cache and self._settings.speculation else Proposer()
        if info.draft_vocabulary:
            self._proposer = DraftModelProposer(executor)
        for request in self._requests.values():
            request.pages, request.under_way = [], []
            self._scheduler.add(request)

    @property
    def _is_idle(self) -> bool:
        return self._scheduler.is_idle and not self._under_way

    def _take(self, commands: SimpleQueue[Command]) -> Iterator[Command]:
        """The commands that have come. With no work to do, it sleeps until one does."""
        if self._is_idle:
            self._apply_cache_updates()
            try:
                yield commands.get(timeout=min(_MOST_IDLE_SECONDS, environment.timeout_seconds() / 4))
            except Empty:
                self._executor.keep_alive()
        with suppress(Empty):
            for _ in range(commands.qsize()):
                yield commands.get_nowait()

    def _add(self, prompts: Sequence[Prompt]) -> None:
        rules, tokenizer, longest = self._encoder.rules, self._encoder.tokenizer, self._executor.info.longest
        for prompt in prompts:
            request = Request(prompt, prompts[0].id, rules, tokenizer, self._grammars, longest)
            self._requests[prompt.id] = request
            self._scheduler.add(request)

    def _cancel(self, request_id: int) -> list[Request]:
        request = self._requests.get(request_id)
        if request is None:  # it has just ended
            return []
        request.outcome = "cancelled"
        self._remove(request)
        return [request]

    def _remove(self, request: Request) -> None:
        self._scheduler.remove(self._requests.pop(request.id))

    def step(self) -> list[Request]:
        """Starts what can be started, ends the oldest steps once every stage has one, and returns what has changed."""
        batch = self._scheduler.schedule()
        self._apply_cache_updates()
        changed: list[Request] = []
        for group in self._groups(batch):
            changed += self._start([work for work in group if work.is_wanted])
            if len(self._under_way) == self._scheduler.limits.stages:
                changed += self._finish(*self._under_way.popleft())
        if not batch and self._under_way:
            changed += self._finish(*self._under_way.popleft())
        return list(dict.fromkeys(changed))

    def _start(self, group: list[Work]) -> list[Request]:
        """Starts one pass through the model. Returns the requests that have failed."""
        if not group:
            return []
        try:
            self._proposer.propose(group, self._scheduler)
            sequences = list(map(_input_of, group))
            self._executor.start(sequences)
        except StepFailed as failure:
            return self._fail(group, failure)
        self._under_way.append((group, [each.outputs for each in sequences]))
        return []

    def _finish(self, group: list[Work], outputs: list[int]) -> list[Request]:
        """Ends the oldest step, in which each work gets so many rows of the logits."""
        try:
            logits = self._executor.result()
        except StepFailed as failure:
            return self._fail([work for work in group if work.is_wanted], failure)
        advanced = []
        for work, count, end in zip(group, outputs, accumulate(outputs)):
            if work.is_wanted:
                self._advance(work, logits[end - count : end])
                advanced.append(work.request)
        for request in advanced:
            if request.outcome:
                self._remove(request)
        return advanced

    def _fail(self, group: list[Work], failure: StepFailed) -> list[Request]:
        for work in group:
            work.request.outcome = RuntimeError(f"the model failed on this request: {failure}")
            self._remove(work.request)
        return [work.request for work in group]

    def _apply_cache_updates(self) -> None:
        """Tells the ranks which pages to copy, and which requests to forget."""
        scheduler = self._scheduler
        if scheduler.copies or scheduler.dropped:
            self._executor.apply_cache_updates(CacheUpdates(scheduler.copies, scheduler.dropped))
            scheduler.copies, scheduler.dropped = [], []

    def _groups(self, batch: Sequence[Work]) -> list[list[Work]]:
        """The parts of a step that each take one pass through the model."""
        if not self._scheduler.limits.batches:
            return [[work] for work in batch]
        groups = [[work for work in batch if work.request.is_long == is_long] for is_long in (False, True)]
        return [group for group in groups if group]

    def _advance(self, work: Work, logits: np.ndarray) -> None:
        request = work.request
        try:
            accepted = request.advance(logits, work.draft_tokens)
        except Exception as error:  # as from a rule of the generation config, or from the tokenizer
            request.outcome = RuntimeError(f"no token could be chosen for this request: {error!r}")
            return
        request.under_way.remove(work)
        request.cached += work.count + accepted
        self._proposer.learn(work, accepted)
        self._scheduler.keep_full_pages(request)


def _input_of(work: Work) -> SequenceInput:
    request = work.request
    tokens = request.tokens[work.start : work.start + work.count] + work.draft_tokens
    pages = [page.number for page in request.pages]
    return SequenceInput(request.id, tokens, work.start, pages, work.outputs, request.is_long)
