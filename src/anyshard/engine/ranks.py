"""Keeps an engine's ranks in step. The first decides everything, and tells the others what to run."""

import json
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from anyshard.comm import MeshContext
from anyshard.engine.runners import Piece, Runner

# Most orders fit the first broadcast, which starts with the order's length.
_FIRST_BYTES = 2048
_LENGTH_BYTES = 8


class StepFailed(Exception):
    """A step raised on every rank, and they are still in step. Its cause is the error."""


class Ranks:
    """All of an engine's ranks, as one of them sees them. Each has a runner for the model, and one for any draft."""

    def __init__(self, runners: Sequence[Runner], context: MeshContext | None) -> None:
        self._runners, self._context = runners, context

    def run(self, runner: int, pieces: Sequence[Piece]) -> Tensor:
        """Raises StepFailed if the ranks can go on, and any other error if they cannot."""
        self._broadcast({"runner": runner, "pieces": pieces})
        try:
            return self._run(runner, pieces)
        except Exception as error:
            try:
                self.keep_alive()  # which raises unless every rank failed at the same point
            except Exception as verdict:
                raise RuntimeError(f"{error}; {verdict}") from error
            raise StepFailed from error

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
        while (order := self._broadcast(None)) is not None:
            if "pieces" in order:
                with suppress(Exception):  # the first rank has it too, or else the next broadcast raises it
                    self._run(order["runner"], list(map(Piece._make, order["pieces"])))
            else:
                self._tidy(order["copies"], order["dropped"])

    def _tidy(self, copies: Sequence[tuple[int, int]], dropped: Sequence[int]) -> None:
        for runner in self._runners:
            runner.tidy(copies, dropped)

    def _run(self, runner: int, pieces: Sequence[Piece]) -> Tensor:
        with self._context.reporting_failure() if self._context else nullcontext():
            return self._runners[runner].run(pieces)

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
