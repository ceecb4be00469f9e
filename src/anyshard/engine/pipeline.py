"""The executor on rank 0. It hands each step round the stages: to each later stage's first rank, and back.

Steps reach every stage in the order in which they were started. So a page may be given to another request while a
step that uses it is still under way.
"""

from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from anyshard.backends.protocol import SequenceInput
from anyshard.engine.executor import Executor, ExecutorInfo, StepFailed
from anyshard.engine.rank_messages import CacheUpdates, Failed, Finish, Hidden, Relayed, Step, decode_relayed, encode
from anyshard.engine.stage import StageRank
from anyshard.system import environment
from anyshard.transport.links import Receiver, Sender
from anyshard.transport.watch import Watch


class Ring(NamedTuple):
    """A stage's links to the stages before and after it."""

    previous: Receiver
    following: Sender

    def send(self, message: Relayed | None) -> None:
        self.following.send(b"" if message is None else encode(message))

    def receive(self) -> Relayed | None:
        """None is the last."""
        message = self.previous.receive(environment.timeout_seconds())
        return decode_relayed(message) if message else None


class Pipeline(Executor):
    def __init__(
        self, info: ExecutorInfo, stage: StageRank, ring: Ring | None, spare: Sequence[Sender], watch: Watch
    ) -> None:
        """A single stage has no ring. The `spare` ranks have no work."""
        self.info, self.monitors = info, [watch]
        self._stage, self._ring, self._spare = stage, ring, spare
        self._logits: deque[np.ndarray] = deque()
        self._updates = CacheUpdates()  # the later stages hear of these with the next step

    def start(self, sequences: list[SequenceInput]) -> None:
        result = self._stage.run(Step(sequences))
        if self._ring is None:
            self._logits.append(result)
        else:
            self._send(self._ring, Step(sequences, Hidden.of(result)))

    def _send(self, ring: Ring, step: Step | None) -> None:
        ring.send(Relayed(self._updates, step))
        self._updates = CacheUpdates()

    def result(self) -> np.ndarray:
        if self._ring is None:
            return self._logits.popleft()
        match self._ring.receive():
            case Relayed(step=Step(sequences, Hidden() as hidden)):
                outputs = sum(each.outputs for each in sequences)
                return self._stage.run(Finish(hidden, outputs)) if outputs else np.empty((0, 0), np.float32)
            case Relayed(step=Failed(error)):
                raise StepFailed(error)
        raise RuntimeError("the last stage is out of step with the first")

    def run_draft(self, sequences: list[SequenceInput]) -> np.ndarray:
        return self._stage.run(Step(sequences, is_draft=True))

    def apply_cache_updates(self, updates: CacheUpdates) -> None:
        self._stage.apply_cache_updates(updates)
        if self._ring:
            self._updates.copies += updates.copies
            self._updates.dropped += updates.dropped

    def keep_alive(self) -> None:
        self._stage.apply_cache_updates(CacheUpdates())
        if self._ring:
            self._send(self._ring, None)
            self._ring.receive()

    def dismiss(self) -> None:
        self._stage.dismiss()
        if self._ring:
            self._ring.send(None)
            while self._ring.receive():
                pass
        for sender in self._spare:
            with suppress(RuntimeError):  # nothing depends on it, so it may have gone
                sender.send(b"")


def relay(stage: StageRank, ring: Ring) -> None:
    """Runs on the first rank of each later stage, until it is dismissed."""
    while message := ring.receive():
        updates, step = message.updates, message.step
        if not isinstance(step, Step) or updates.copies or updates.dropped:
            stage.apply_cache_updates(updates)
        if isinstance(step, Step):
            try:
                step = Step(step.sequences, Hidden.of(stage.run(step)))
            except StepFailed as failure:
                step = Failed(str(failure))
        ring.send(Relayed(updates, step))
    stage.dismiss()
    ring.send(None)
