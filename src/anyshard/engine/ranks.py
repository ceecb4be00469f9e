"""Keeps the ranks of one stage in step. The first broadcasts orders, which tell the others what to run."""

import json
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshard.distributed import MeshContext
from anyshard.distributed.links import empty_of, form_of
from anyshard.engine.runners import Piece, Runner

MODEL_RUNNER, DRAFT_RUNNER = 0, 1  # their places among a rank's runners
# Most orders fit the first broadcast, which starts with the order's length.
_FIRST_BYTES = 2048
_LENGTH_BYTES = 8


class StepFailed(Exception):
    """A step raised on every rank of a stage, and they are still in step. Its message is the error."""


class Ranks:
    """A stage's ranks, as one of them sees them. Each has a runner for the model, and one for any draft."""

    def __init__(self, runners: Sequence[Runner], context: MeshContext | None) -> None:
        self._runners, self._context = runners, context

    def run(self, runner: int, pieces: Sequence[Piece], hidden: Tensor | None = None) -> Tensor:
        """Runs a step on all. This and `finish` raise StepFailed if the ranks can go on, and any other error if not."""
        return self._lead({"runner": runner, "pieces": pieces}, hidden)

    def finish(self, hidden: Tensor, outputs: int) -> Tensor:
        return self._lead({"outputs": outputs}, hidden)

    def _lead(self, order: dict[str, Any], hidden: Tensor | None) -> Tensor:
        self._broadcast(order | {"hidden": None if hidden is None else form_of(hidden)})
        if self._context and hidden is not None:
            self._context.broadcast(hidden)
        try:
            return self._compute(order, hidden)
        except Exception as error:
            try:
                self.keep_alive()  # which raises unless every rank failed at the same point
            except Exception as verdict:
                raise RuntimeError(f"{error}; {verdict}") from error
            raise StepFailed(repr(error)) from error

    def tidy(self, copies: Sequence[tuple[int, int]], dropped: Sequence[int]) -> None:
        self._broadcast({"copies": copies, "dropped": dropped})
        self._tidy(copies, dropped)

    def keep_alive(self) -> None:
        """Shows that all ranks are there, and starts the others' timeout anew."""
        self.tidy([], [])

    def dismiss(self) -> None:
        self._broadcast(None)

    def follow(self) -> None:
        """Runs on every rank but the first, until that dismisses it."""
        assert self._context is not None
        while (order := self._broadcast(None)) is not None:
            if "copies" in order:
                self._tidy(order["copies"], order["dropped"])
                continue
            hidden = None
            if order["hidden"]:
                self._context.broadcast(hidden := empty_of(order["hidden"]))
            with suppress(Exception):  # the first rank has it too, or else the next broadcast raises it
                self._compute(order, hidden)

    def _tidy(self, copies: Sequence[tuple[int, int]], dropped: Sequence[int]) -> None:
        for runner in self._runners:
            runner.tidy(copies, dropped)

    def _compute(self, order: dict[str, Any], hidden: Tensor | None) -> Tensor:
        with self._context.reporting_failure() if self._context else nullcontext():
            if "pieces" in order:
                return self._runners[order["runner"]].run(list(map(Piece._make, order["pieces"])), hidden)
            assert hidden is not None
            return self._runners[MODEL_RUNNER].finish(hidden, order["outputs"])

    def _broadcast(self, order: Any) -> Any:
        """Returns the first rank's order. It travels as JSON, so that no rank runs another's code."""
        if self._context is None:
            return order
        text = json.dumps(order, separators=(",", ":")).encode()
        message = len(text).to_bytes(_LENGTH_BYTES, "little") + text
        first = self._broadcast_bytes(message[:_FIRST_BYTES], _FIRST_BYTES)
        end = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES], "little")
        rest = self._broadcast_bytes(message[_FIRST_BYTES:], end - _FIRST_BYTES) if end > _FIRST_BYTES else b""
        return order if self._context.rank == 0 else json.loads((first + rest)[_LENGTH_BYTES:end])

    def _broadcast_bytes(self, data: bytes, length: int) -> bytes:
        assert self._context is not None
        buffer = bytearray(data.ljust(length))
        self._context.broadcast(torch.from_numpy(np.frombuffer(buffer, np.uint8)))
        return bytes(buffer)
