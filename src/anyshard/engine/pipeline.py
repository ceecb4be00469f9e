"""Hands each step round the stages: from the first rank to each later stage's first rank, and back.

Steps reach every stage in the order in which they were started. So a page may be given to another request while a
step that uses it is still under way.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard.distributed.links import Message, Receiver, Sender
from anyshard.engine.ranks import MODEL_RUNNER, Ranks, StepFailed
from anyshard.engine.runners import Piece
from anyshard.system import environment


class Neighbours(NamedTuple):
    """A stage's links in the ring that the stages form."""

    previous: Receiver
    following: Sender

    def receive(self) -> Message:
        return self.previous.receive(environment.timeout_seconds())


@dataclass
class Pipeline:
    """All ranks, as the first one sees them."""

    first_stage: Ranks
    stages: int
    neighbours: Neighbours | None  # None if there is one stage
    spare_ranks: Sequence[Sender]  # which have no work
    # The later stages hear of these with the next step.
    _copies: list[tuple[int, int]] = field(default_factory=list)
    _dropped: list[int] = field(default_factory=list)

    def start(self, pieces: Sequence[Piece]) -> Callable[[], Tensor]:
        """Runs a step on the first stage, and returns a function that waits for its logits. Call those in order.

        Either raises StepFailed if the ranks can go on, and any other error if they cannot.
        """
        result = self.first_stage.run(MODEL_RUNNER, pieces)
        if self.neighbours is None:
            return lambda: result
        self._send(self.neighbours, pieces, result)
        return partial(self._finish, self.neighbours, sum(piece.outputs for piece in pieces))

    def _send(self, neighbours: Neighbours, pieces: Sequence[Piece], hidden: Tensor | None) -> None:
        order = {"copies": self._copies, "dropped": self._dropped, "pieces": pieces, "failure": None}
        neighbours.following.send(Message(order, hidden))
        self._copies, self._dropped = [], []

    def _finish(self, neighbours: Neighbours, outputs: int) -> Tensor:
        order, hidden = neighbours.receive()
        if hidden is None:
            raise StepFailed(order["failure"])
        return self.first_stage.finish(hidden, outputs) if outputs else torch.empty(0)

    def tidy(self, copies: Sequence[tuple[int, int]], dropped: Sequence[int]) -> None:
        self.first_stage.tidy(copies, dropped)
        if self.neighbours:
            self._copies += copies
            self._dropped += dropped

    def keep_alive(self) -> None:
        """Shows that all stages are there, and starts their timeouts anew. No step may be under way."""
        self.first_stage.keep_alive()
        if self.neighbours:
            self._send(self.neighbours, [], None)
            self.neighbours.receive()

    def dismiss(self) -> None:
        self.first_stage.dismiss()
        if self.neighbours:
            self.neighbours.following.send(Message(None))
            while self.neighbours.receive().value is not None:
                pass
        for sender in self.spare_ranks:
            with suppress(RuntimeError):  # nothing depends on it, so it may have gone
                sender.send(Message(None))


def relay(stage: Ranks, neighbours: Neighbours) -> None:
    """Runs on the first rank of each later stage, until it is dismissed."""
    while (message := neighbours.receive()).value is not None:
        neighbours.following.send(_carry_out(stage, *message))
    stage.dismiss()
    neighbours.following.send(Message(None))


def _carry_out(stage: Ranks, order: dict[str, Any], hidden: Tensor | None) -> Message:
    """Returns the message for the next stage. One with no hidden states is a failed step, or keeps the ranks alive."""
    if hidden is None or order["copies"] or order["dropped"]:
        stage.tidy(order["copies"], order["dropped"])
    if hidden is None:
        return Message(order)
    try:
        return Message(order, stage.run(MODEL_RUNNER, list(map(Piece._make, order["pieces"])), hidden))
    except StepFailed as failure:
        return Message(order | {"failure": str(failure)})
