"""The engine's loop, which runs on the first rank: take commands, schedule, run, choose tokens, report."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import Any

from anyshard.comm import settings
from anyshard.engine.grammars import Grammars
from anyshard.engine.messages import Cancel, Command, EngineInfo, Prompt, Update
from anyshard.engine.ranks import Ranks, StepFailed
from anyshard.engine.request import Request
from anyshard.engine.runners import Piece
from anyshard.engine.scheduler import Scheduler, Work
from anyshard.engine.speculation import Guesser
from anyshard.models.hf.language_model import GenerationRules

_MOST_IDLE_SECONDS = 5.0
_MODEL = 0  # the index of its runner


@dataclass
class Engine:
    info: EngineInfo
    ranks: Ranks
    scheduler: Scheduler
    guesser: Guesser
    rules: GenerationRules
    tokenizer: Any  # None if the model has none
    grammars: Grammars
    batches: bool  # whether requests can share a pass through the model
    _requests: dict[int, Request] = field(default_factory=dict)

    def serve(self, commands: SimpleQueue[Command], report: Callable[[list[Update]], None]) -> None:
        """Works until it is told to stop, and then dismisses the other ranks."""
        while True:
            changed: list[Request] = []
            for command in self._take(commands):
                if command is None:
                    self.ranks.dismiss()
                    return
                changed += self._cancel(command.id) if isinstance(command, Cancel) else self._add(command)
            if not changed and not self.scheduler.is_idle:
                changed = self.step()
            if updates := [update for request in changed if (update := request.update())]:
                report(updates)

    def _take(self, commands: SimpleQueue[Command]) -> Iterator[Command]:
        """The commands that have come. With no work to do, it sleeps until one does."""
        if self.scheduler.is_idle:
            self._tidy()
            try:
                yield commands.get(timeout=min(_MOST_IDLE_SECONDS, settings.timeout_seconds() / 4))
            except Empty:
                self.ranks.keep_alive()
        with suppress(Empty):
            for _ in range(commands.qsize()):
                yield commands.get_nowait()

    def _add(self, prompts: Sequence[Prompt]) -> list[Request]:
        longest = self.info.longest
        for prompt in prompts:
            request = self._requests[prompt.id] = Request(prompt, self.rules, self.tokenizer, self.grammars, longest)
            self.scheduler.add(request)
        return []

    def _cancel(self, request_id: int) -> list[Request]:
        request = self._requests.get(request_id)
        if request is None:  # it has just ended
            return []
        request.outcome = "cancelled"
        self._remove(request)
        return [request]

    def _remove(self, request: Request) -> None:
        self.scheduler.remove(self._requests.pop(request.id))

    def step(self) -> list[Request]:
        """Advances some requests, and returns them."""
        batch = self.scheduler.schedule()
        self._tidy()
        for group in self._groups(batch):
            try:
                self.guesser.guess(group, self.scheduler)
                logits = self.ranks.run(_MODEL, list(map(_piece_of, group))).unbind()
            except StepFailed as failure:
                for work in group:
                    work.request.outcome = RuntimeError(f"the model failed on this request: {failure.__cause__!r}")
                continue
            first = 0
            for work in group:
                outputs = work.outputs
                self._advance(work, logits[first : first + outputs])
                first += outputs
        for work in batch:
            if work.request.outcome:
                self._remove(work.request)
        return [work.request for work in batch]

    def _tidy(self) -> None:
        scheduler = self.scheduler
        if scheduler.copies or scheduler.dropped:
            self.ranks.tidy(scheduler.copies, scheduler.dropped)
            scheduler.copies, scheduler.dropped = [], []

    def _groups(self, batch: Sequence[Work]) -> list[list[Work]]:
        """The parts of a step that each take one pass through the model."""
        if not self.batches:
            return [[work] for work in batch]
        groups = [[work for work in batch if work.request.is_long == is_long] for is_long in (False, True)]
        return [group for group in groups if group]

    def _advance(self, work: Work, logits: Sequence[Any]) -> None:
        request = work.request
        try:
            right = request.advance(logits, work.guesses)
        except Exception as error:  # as from a rule of the generation config, or from the tokenizer
            request.outcome = RuntimeError(f"no token could be chosen for this request: {error!r}")
            return
        request.cached += work.count + right
        self.guesser.learn(work, right)
        self.scheduler.keep_full_pages(request)


def _piece_of(work: Work) -> Piece:
    request = work.request
    tokens = request.tokens[request.cached : request.cached + work.count] + work.guesses
    pages = [page.number for page in request.pages]
    return Piece(request.id, tokens, request.cached, pages, work.outputs, request.is_long)
