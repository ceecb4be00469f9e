"""Tells the ranks of a group at once when one of them fails alone, and why.

A rank that raises halfway through a step skips the step's other collectives. If all ranks raise at the same point,
they are still in step, and go on. If not, the next collective of one would meet an older one of another, so every
collective raises from then on, with the cause.
"""

import sys
import time
from collections.abc import Callable
from typing import NamedTuple, NoReturn

import torch.distributed as dist

from anyshard.distributed.board import Board
from anyshard.system import environment
from anyshard.transport.consensus import describe

POLL_SECONDS = 0.2
_SETTLING_POLL_SECONDS = 0.005
# Autograd does not say what a backward pass raised. The rank does as it exits, which takes it this long at most.
_CAUSE_SECONDS = 1.0


class OutOfStep(RuntimeError):
    """The ranks' collectives no longer pair up, and cannot be used again."""


class _Notice(NamedTuple):
    rank: int  # in the whole job
    collectives: int | None  # how many it had begun, or None if the ranks are known to be out of step
    cause: str | None


class Failures:
    """Counts this rank's collectives in one group, and compares that with the count at which others have failed."""

    def __init__(self, board: Board, size: int, has_lost_a_rank: Callable[[], bool]) -> None:
        self.collectives = 0
        self._board, self._size, self._rank = board, size, dist.get_rank()
        self._has_lost_a_rank = has_lost_a_rank
        self._own: _Notice | None = None  # until every rank is known to have failed at the same point
        self._notices: dict[_Notice, float] = {}  # each with the time at which it was read
        self._in_step_at = -1
        self._last_poll = 0.0
        self._verdict: str | None = None

    def report(self, error: BaseException | None) -> None:
        """Says that this rank has left a step early. None stands for the unknown error of a backward pass."""
        if self._verdict is None and self._size > 1:
            self._own = _Notice(self._rank, self.collectives, None if error is None else describe(error))
            self._board.post(self._own)

    def give_up(self, reason: str) -> NoReturn:
        """Makes all ranks' collectives raise from now on, those that are waiting included."""
        if self._verdict is None:
            self._verdict = reason
            self._board.post(_Notice(self._rank, None, reason))
        raise OutOfStep(self._verdict)

    def interrupt(self, reason: str) -> None:
        """Makes this rank's collectives raise from now on, one that is waiting included. Any thread may call it."""
        self._verdict = self._verdict or reason

    def require_in_step(self) -> None:
        if self._verdict is not None:
            raise OutOfStep(self._verdict)

    def begin_collective(self) -> None:
        self.require_in_step()
        if self._own is not None:
            self._wait_for_others_to_fail(self._own)
        self.collectives += 1

    def poll(self) -> None:
        """Runs now and then during a wait, and raises if the wait is for a rank that has failed."""
        if time.monotonic() - self._last_poll >= POLL_SECONDS:
            self._last_poll = time.monotonic()
            self.check(may_wait_for_cause=True)

    def check(self, may_wait_for_cause: bool = False) -> None:
        """Raises if a rank has failed before the last collective that this one began."""
        self.require_in_step()
        for notice, read_at in self._read():
            if notice.collectives is not None and notice.collectives < self.collectives:
                is_early = may_wait_for_cause and time.monotonic() - read_at < _CAUSE_SECONDS
                if notice.cause is not None or not is_early:
                    self._blame(notice)

    def _read(self) -> list[tuple[_Notice, float]]:
        """Returns the failures since the ranks were last in step. Those with a cause come first."""
        for notice in map(_Notice._make, self._board.read_new()):
            if notice.collectives is None:
                self._verdict = self._verdict or notice.cause
            elif notice.collectives > self._in_step_at:
                self._notices[notice] = time.monotonic()
        self.require_in_step()
        return sorted(self._notices.items(), key=lambda item: item[0].cause is None)

    def _wait_for_others_to_fail(self, own: _Notice) -> None:
        """Returns once every rank has failed where this one did. A rank that has not says so from its own wait."""
        if own.cause is None and sys.exception() is not None:  # the caller is still handling it
            self.report(sys.exception())
        deadline = time.monotonic() + environment.timeout_seconds()
        while len({notice.rank for notice, _ in self._read() if notice.collectives == own.collectives}) < self._size:
            self.check()
            if time.monotonic() > deadline or self._has_lost_a_rank():
                self._blame(own)
            time.sleep(_SETTLING_POLL_SECONDS)
        self._own, self._in_step_at = None, self.collectives
        self._notices = {notice: at for notice, at in self._read() if notice.collectives != own.collectives}

    def _blame(self, notice: _Notice) -> NoReturn:
        cause = notice.cause or "its backward pass raised an error, which that rank has caught"
        self.give_up(f"rank {notice.rank} failed while the others went on, so the ranks are out of step: {cause}")
