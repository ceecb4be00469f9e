"""The engine's loop, which runs on the first rank: take commands, schedule, run, choose tokens, report."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import Empty, SimpleQueue
from typing import NamedTuple

from torch import Tensor

from anyshard.chat.detokenizer import Vocabulary
from anyshard.chat.grammars import Grammars
from anyshard.distributed.watch import Watch
from anyshard.engine.commands import Cancel, Command, EngineInfo, Prompt, Update
from anyshard.engine.pipeline import Pipeline
from anyshard.engine.ranks import StepFailed
from anyshard.engine.request import Request, Work
from anyshard.engine.runners import Piece
from anyshard.engine.scheduler import Scheduler
from anyshard.engine.speculation import Guesser
from anyshard.models.language_model import GenerationRules
from anyshard.system import environment

_MOST_IDLE_SECONDS = 5.0


class _Started(NamedTuple):
    """A step that is under way."""

    group: list[Work]
    outputs: list[int]  # how many rows of the logits each work gets
    wait_for_logits: Callable[[], Tensor]


@dataclass
class Engine:
    info: EngineInfo
    pipeline: Pipeline
    watch: Watch
    scheduler: Scheduler
    guesser: Guesser
    rules: GenerationRules
    vocabulary: Vocabulary | None  # None if the model has no tokenizer
    grammars: Grammars
    _requests: dict[int, Request] = field(default_factory=dict)
    _under_way: deque[_Started] = field(default_factory=deque)

    def serve(self, commands: SimpleQueue[Command], report: Callable[[list[Update]], None]) -> None:
        """Works until it is told to stop, and then dismisses the other ranks."""
        with self.watch.keeping():
            self._serve(commands, report)

    @property
    def _is_idle(self) -> bool:
        return self.scheduler.is_idle and not self._under_way

    def _serve(self, commands: SimpleQueue[Command], report: Callable[[list[Update]], None]) -> None:
        while True:
            changed: list[Request] = []
            for command in self._take(commands):
                if command is None:
                    self.pipeline.dismiss()
                    return
                if isinstance(command, Cancel):
                    changed += self._cancel(command.id)
                else:
                    self._add(command)
            if not changed and not self._is_idle:
                changed = self.step()
            if updates := [update for request in changed if (update := request.update())]:
                report(updates)

    def _take(self, commands: SimpleQueue[Command]) -> Iterator[Command]:
        """The commands that have come. With no work to do, it sleeps until one does."""
        if self._is_idle:
            self._tidy()
            try:
                yield commands.get(timeout=min(_MOST_IDLE_SECONDS, environment.timeout_seconds() / 4))
            except Empty:
                self.pipeline.keep_alive()
        with suppress(Empty):
            for _ in range(commands.qsize()):
                yield commands.get_nowait()

    def _add(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            request = Request(prompt, prompts[0].id, self.rules, self.vocabulary, self.grammars, self.info.longest)
            self._requests[prompt.id] = request
            self.scheduler.add(request)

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
        """Starts what can be started, ends the oldest steps once every stage has one, and returns what has changed."""
        batch = self.scheduler.schedule()
        self._tidy()
        changed: list[Request] = []
        for group in self._groups(batch):
            changed += self._start([work for work in group if work.is_wanted])
            if len(self._under_way) == self.pipeline.stages:
                changed += self._finish(self._under_way.popleft())
        if not batch and self._under_way:
            changed += self._finish(self._under_way.popleft())
        return list(dict.fromkeys(changed))

    def _start(self, group: list[Work]) -> list[Request]:
        """Starts one pass through the model. Returns the requests that have failed."""
        if not group:
            return []
        try:
            self.guesser.guess(group, self.scheduler)
            pieces = list(map(_piece_of, group))
            self._under_way.append(_Started(group, [piece.outputs for piece in pieces], self.pipeline.start(pieces)))
        except StepFailed as failure:
            return self._fail(group, failure)
        return []

    def _finish(self, step: _Started) -> list[Request]:
        try:
            logits = step.wait_for_logits().split(step.outputs)
        except StepFailed as failure:
            return self._fail([work for work in step.group if work.is_wanted], failure)
        advanced = []
        for work, own_logits in zip(step.group, logits):
            if work.is_wanted:
                self._advance(work, own_logits.unbind())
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

    def _tidy(self) -> None:
        """Tells the ranks which pages to copy, and which requests to forget."""
        scheduler = self.scheduler
        if scheduler.copies or scheduler.dropped:
            self.pipeline.tidy(scheduler.copies, scheduler.dropped)
            scheduler.copies, scheduler.dropped = [], []

    def _groups(self, batch: Sequence[Work]) -> list[list[Work]]:
        """The parts of a step that each take one pass through the model."""
        if not self.scheduler.limits.batches:
            return [[work] for work in batch]
        groups = [[work for work in batch if work.request.is_long == is_long] for is_long in (False, True)]
        return [group for group in groups if group]

    def _advance(self, work: Work, logits: Sequence[Tensor]) -> None:
        request = work.request
        try:
            right = request.advance(logits, work.guesses)
        except Exception as error:  # as from a rule of the generation config, or from the tokenizer
            request.outcome = RuntimeError(f"no token could be chosen for this request: {error!r}")
            return
        request.under_way.remove(work)
        request.cached += work.count + right
        self.guesser.learn(work, right)
        self.scheduler.keep_full_pages(request)


def _piece_of(work: Work) -> Piece:
    request = work.request
    tokens = request.tokens[work.start : work.start + work.count] + work.guesses
    pages = [page.number for page in request.pages]
    return Piece(request.id, tokens, work.start, pages, work.outputs, request.is_long)
