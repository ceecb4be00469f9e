"""Enforces that one thread at a time uses a group. Collectives pair up by their order alone, which threads lose."""

import re
import threading
from collections.abc import Callable
from typing import NamedTuple

import torch.distributed as dist

from anyshard.distributed.board import Board
from anyshard.distributed.failures import Failures, OutOfStep

_RULE = "Threads must use a mesh one at a time, and in the same order on every rank"


class _Handover(NamedTuple):
    """A rank's notice that another of its threads has taken over."""

    rank: int
    collectives: int
    thread: str
    previous_thread: str
    running_threads: list[str]  # but for the main one, which every rank has

    def contradicts(self, other: "_Handover") -> bool:
        """Whether two ranks have let their threads go in different orders.

        Other names alone do not show that: ranks may name or number the thread of one job differently.
        """
        if self.collectives != other.collectives or self.thread == other.thread:
            return False
        if self.thread == other.previous_thread and other.thread == self.previous_thread:
            return True
        if _is_numbered(self.thread) and _is_numbered(other.thread):  # which any earlier thread of one rank shifts
            return set(filter(_is_numbered, self.running_threads)) == set(filter(_is_numbered, other.running_threads))
        return self.thread in other.running_threads or other.thread in self.running_threads


class Turn:
    """The context of each collective of a group."""

    def __init__(self, failures: Failures, board: Board) -> None:
        self._failures, self._board, self._rank = failures, board, dist.get_rank()
        self._lock = threading.Lock()
        self._thread = self._previous_thread = threading.main_thread()
        self._handover: _Handover | None = None  # set during a thread's first collective
        self._unmatched: list[_Handover] = []
        self.before_next: Callable[[], None] | None = None  # a check that has been put off, with collectives of its own

    def settle(self) -> None:
        check, self.before_next = self.before_next, None
        if check:
            check()

    def __enter__(self) -> None:
        if self.before_next:
            self.settle()
        thread = threading.current_thread()
        if not self._lock.acquire(blocking=False):
            who = "a signal handler" if thread is self._thread else f"the thread {thread.name}"
            self._failures.give_up(f"on rank {self._rank}, {who} began a collective while another ran. {_RULE}")
        try:
            self._failures.begin_collective()
            if thread is not self._thread and not _is_native(thread):
                self._take_over(thread)
        except BaseException:
            self._lock.release()
            raise

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if self._handover:
                self._compare_threads(self._handover)
            if error is None:
                self._failures.require_in_step()
            elif isinstance(error, RuntimeError) and not isinstance(error, OutOfStep):
                self._explain(error)
        finally:
            self._handover = None
            self._lock.release()

    def _take_over(self, thread: threading.Thread) -> None:
        self._previous_thread, self._thread = self._thread, thread
        job, previous_job = _job_of(thread), _job_of(self._previous_thread)
        if job == previous_job:
            return
        running = [_job_of(each) for each in threading.enumerate() if each is not threading.main_thread()]
        self._handover = _Handover(self._rank, self._failures.collectives, job, previous_job, running)
        self._board.post(self._handover)

    def _compare_threads(self, own: _Handover) -> None:
        notices = [*self._unmatched, *map(_Handover._make, self._board.read_new())]
        self._unmatched = [other for other in notices if other.collectives > own.collectives]
        for other in notices:
            if own.contradicts(other):
                self._failures.give_up(
                    f"a collective of the thread {own.thread} on rank {own.rank} met one of the thread "
                    f"{other.thread} on rank {other.rank}. {_RULE}"
                )

    def _explain(self, error: RuntimeError) -> None:
        """A transport sees only that a rank has ended or makes another call. This raises the reason, if it is known."""
        self._failures.check()
        has_two_threads = self._previous_thread is not self._thread and self._previous_thread.is_alive()
        if has_two_threads and "do not match" in str(error):
            names = f"{self._previous_thread.name} and {self._thread.name}"
            self._failures.give_up(f"{error}. On rank {self._rank}, the threads {names} both use the mesh. {_RULE}")


def _is_native(thread: threading.Thread) -> bool:
    """Whether Python did not start it. Autograd runs a GPU's backward pass on such a thread, while its caller waits."""
    return thread.name.startswith("Dummy-")


def _is_numbered(name: str) -> bool:
    """Whether it is a name that Python has given, by counting the threads or pools of a process."""
    return re.match(r"(Thread|ThreadPoolExecutor)-\d", name) is not None


def _job_of(thread: threading.Thread) -> str:
    """A thread's name without its number in a pool, since any of a pool's threads may get a given task."""
    return re.sub(r"_\d+$", "", thread.name)
