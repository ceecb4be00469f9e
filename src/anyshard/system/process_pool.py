"""Starts the processes of local ranks, runs functions on them, and ends them all when one fails."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from functools import partial
from multiprocessing.connection import Connection, Pipe
from typing import Any, TypeVar

from anyshard.system.background import in_background
from anyshard.system.environment import loopback_environment
from anyshard.system.numa import pinned
from anyshard.system.resources import divide_threads, usable_threads
from anyshard.system.worker import Failure, Success

Result = TypeVar("Result")

# The worker needs the caller's import path before it can import anything else.
# The imports make no garbage, and searching their objects for some would take a fifth of a short-lived rank's time.
_BOOT = """
import gc, sys
sys.path[:] = sys.argv[4:]
gc.disable()
from {program} import main
gc.freeze()
gc.enable()
main(*sys.argv[1:4])
"""
# How often ranks that have not answered are checked on.
_GRACE_SECONDS = 2.0
# Ctrl-Z stops the caller too, so a rank that stays stopped for this many of its polls was stopped alone.
_STOPPED_POLLS = 5
# Each is a Python process, of some hundreds of MB if it imports torch.
MAX_LOCAL_RANKS = 256


def check_local_ranks(ranks: int) -> None:
    if type(ranks) is not int or ranks < 1:
        raise ValueError(f"ranks must be a whole number of at least 1, not {ranks!r}")
    if ranks > MAX_LOCAL_RANKS:
        raise ValueError(f"cannot start {ranks} ranks on one host: the limit is {MAX_LOCAL_RANKS}")


class ProcessPool(ExitStack):
    """Local ranks that run one function after another. After an error, close it."""

    _PROGRAM = "anyshard.system.worker"  # the module whose `main` each process runs
    _dumps: Callable[[Any], bytes] = staticmethod(pickle.dumps)
    _loads: Callable[[bytes], Any] = staticmethod(pickle.loads)

    def __init__(
        self,
        ranks: int,
        descriptors: Callable[[int], Sequence[int]] = lambda rank: (),
        cores: Sequence[Sequence[int]] | None = None,
        first_rank: int = 0,
    ) -> None:
        """Each rank inherits its `descriptors`, under the same numbers, and is pinned to any `cores`.

        With a `first_rank` of 1, the caller is rank 0, and keeps its part of the threads.
        """
        check_local_ranks(ranks)
        super().__init__()
        self._descriptors = descriptors
        self._processes: dict[int, subprocess.Popen[bytes]] = {}
        self._connections: dict[int, Connection] = {}
        self._running: dict[Future[bytes | None], int] = {}
        self.threads = divide_threads(usable_threads(), [len(own) for own in cores] if cores else [1] * ranks)
        try:
            self._start(range(first_rank, ranks), cores)
            self.callback(lambda: wait(self._running))  # before their connections close
        except BaseException:
            self.close()
            raise

    def _start(self, ranks: range, cores: Sequence[Sequence[int]] | None) -> None:
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="anyshard-", ignore_cleanup_errors=True))
        # Nothing is ever written to the lifeline. It closes when this process dies, however that happens.
        lifeline, lifeline_writer = os.pipe()
        self.callback(os.close, lifeline_writer)
        self.callback(os.close, lifeline)
        self.callback(self.kill)
        # The ranks inherit the mask, so Ctrl-C cannot reach one before it is ready to ignore it.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            for rank in ranks:
                with pinned(cores[rank] if cores else None):
                    self._spawn(rank, _environment(rank, ranks.stop, self.threads[rank]), folder, lifeline)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _spawn(self, rank: int, environment: dict[str, str], folder: str, lifeline: int) -> None:
        ours, theirs = Pipe()
        self._connections[rank] = self.enter_context(ours)
        with theirs:
            descriptors = (theirs.fileno(), lifeline)
            self._processes[rank] = subprocess.Popen(
                [
                    sys.executable,
                    "-c",
                    _BOOT.format(program=self._PROGRAM),
                    folder,
                    *map(str, descriptors),
                    *map(str, sys.path),
                ],
                env=environment,
                stdin=None if rank == 0 else subprocess.DEVNULL,
                pass_fds=(*descriptors, *self._descriptors(rank)),
            )

    def kill(self) -> None:
        """Ends the ranks at once. Any thread may call it."""
        for process in self._processes.values():
            process.kill()
        for process in self._processes.values():
            process.wait()

    def __exit__(self, *exception: Any) -> bool | None:
        self.kill()  # before their connections close, which they would report
        return super().__exit__(*exception)

    def run(
        self, fn: Callable[..., Result], *args: Any, timeout: float | None = None, last: bool = False
    ) -> list[Result]:
        """Calls `fn(*args)` on every rank, and returns the results in rank order or raises the earliest failure.

        With `last`, ranks exit once done, so one that waits for a finished rank fails and does not hang.
        """
        watchdog = _Watchdog(self._processes, timeout)
        job = self._dumps((fn, args))
        self._running = running = {in_background(partial(self._call, rank, job)): rank for rank in self._processes}
        results: dict[int, Result] = {}
        while running:
            done = wait(running, watchdog.seconds_to_next_check(), FIRST_COMPLETED).done
            if done:
                results |= self._results_of({running.pop(call): call for call in done})
                continue
            watchdog.check(sorted(running.values()))
            if last:
                for rank in results:
                    self._connections[rank].close()  # which tells the rank to exit
        if last:
            self._let_exit(watchdog)
        return [results[rank] for rank in sorted(results)]

    def _call(self, rank: int, job: bytes) -> bytes | None:
        """Sends a job and returns the rank's report, or None if it dies.

        This runs on a thread, because a stopped rank would block it.
        """
        with suppress(EOFError, OSError):
            self._connections[rank].send_bytes(job)
            return self._connections[rank].recv_bytes()
        return None

    def _results_of(self, finished: dict[int, Future[bytes | None]]) -> dict[int, Any]:
        """Returns the results of finished calls by rank. If any failed, it raises the error that came first."""
        results, failures = {}, []
        for rank, call in finished.items():
            report = call.result()
            outcome: Success | Failure = self._death_of(rank) if report is None else self._loads(report)
            if isinstance(outcome, Failure):
                failures.append(outcome)
            else:
                results[rank] = outcome.result
        if failures:
            raise min(failures, key=lambda failure: failure.time).error
        return results

    def _death_of(self, rank: int) -> Failure:
        """Describes how a rank ended without sending a report."""
        code = self._processes[rank].wait()
        if code < 0:
            name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
            how = f"was killed by {name}"
        else:
            how = f"exited with status {code}"
        # A rank that raises stays alive, so one that died is the cause of the others' errors, and counts as first.
        return Failure(time=float("-inf"), error=RuntimeError(f"rank {rank} {how}"))

    def _let_exit(self, watchdog: "_Watchdog") -> None:
        """Waits for the ranks to exit normally, which flushes the files they left open and joins their threads."""
        for connection in self._connections.values():
            connection.close()
        for rank, process in self._processes.items():
            while process.poll() is None:
                try:
                    process.wait(watchdog.seconds_to_next_check())
                except subprocess.TimeoutExpired:
                    watchdog.check([rank])


def _environment(rank: int, ranks: int, threads: int) -> dict[str, str]:
    """Returns a rank's environment, which gives it its place in the job and its share of the cores."""
    numbers = {
        "RANK": rank,
        "LOCAL_RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_WORLD_SIZE": ranks,
        "OMP_NUM_THREADS": threads,
        "MKL_NUM_THREADS": threads,
    }
    return os.environ | loopback_environment() | {name: str(number) for name, number in numbers.items()}


class _Watchdog:
    """Gives up on ranks that run past their time, or that stay stopped."""

    def __init__(self, processes: dict[int, subprocess.Popen[bytes]], timeout: float | None) -> None:
        self._processes = processes
        self._timeout = timeout
        self._stopped_polls = 0
        self._deadline = time.monotonic() + (float("inf") if timeout is None else timeout)

    def seconds_to_next_check(self) -> float:
        return max(0, min(self._deadline - time.monotonic(), _GRACE_SECONDS))

    def check(self, ranks: list[int]) -> None:
        """Raises if the time is up for these unfinished ranks, or if one has been stopped for too long."""
        if self.seconds_to_next_check() == 0:
            raise TimeoutError(f"rank(s) {ranks} did not finish within {self._timeout} seconds")
        stopped = [rank for rank in ranks if self._is_stopped(rank)]
        self._stopped_polls = self._stopped_polls + 1 if stopped else 0
        if self._stopped_polls == _STOPPED_POLLS:
            raise RuntimeError(f"rank {stopped[0]} was stopped by a signal, and has not been continued")

    def _is_stopped(self, rank: int) -> bool:
        """Whether a signal has stopped a rank. A debugger's stop is reported to the debugger, and does not count."""
        with suppress(ChildProcessError, AttributeError):  # it has ended, or the system has no waitid
            return os.waitid(os.P_PID, self._processes[rank].pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False
