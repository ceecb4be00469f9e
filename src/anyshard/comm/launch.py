"""Runs a function on local ranks, and ends them all when one fails."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any, TypeVar

import torch

from anyshard.comm.startup import loopback_environment
from anyshard.comm.worker import dumps, loads

Result = TypeVar("Result")

# The worker needs the caller's import path before it can import anything else.
_BOOT = "import sys; sys.path[:] = sys.argv[4:]; from anyshard.comm.worker import main; main(*sys.argv[1:4])"
_GRACE_SECONDS = 2.0
# Ctrl-Z stops the caller too, so a rank that stays stopped for this many of its polls was stopped alone.
_STOPPED_POLLS = 5


def launch(fn: Callable[..., Result], *args: Any, ranks: int, timeout: float | None = None) -> list[Result]:
    """Calls `fn(*args)` in `ranks` new processes, and returns their results in rank order.

    The ranks share this process's cores and talk over loopback. If one fails, all end and its exception is
    raised here. After `timeout` seconds all end with a TimeoutError.
    """
    with Workers(ranks) as workers:
        return workers.run(fn, *args, timeout=timeout, last=True)


class Workers(ExitStack):
    """Processes in one process group that run function after function. After an error, close them."""

    def __init__(self, ranks: int) -> None:
        if type(ranks) is not int or ranks < 1:
            raise ValueError(f"ranks must be a whole number of at least 1, not {ranks!r}")
        super().__init__()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        try:
            self._start(ranks)
        except BaseException:
            self.close()
            raise

    def _start(self, ranks: int) -> None:
        folder = self.enter_context(tempfile.TemporaryDirectory(prefix="anyshard-", ignore_cleanup_errors=True))
        # Nothing is ever written to the lifeline. It closes when this process dies, however that happens.
        lifeline, held = os.pipe()
        self.callback(os.close, held)
        self.callback(os.close, lifeline)
        self.callback(self._kill)
        cores = torch.get_num_threads()
        # The ranks inherit the mask, so Ctrl-C reaches this process alone.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            for rank in range(ranks):
                ours, theirs = Pipe()
                self._connections.append(self.enter_context(ours))
                threads = max(1, cores // ranks + (rank < cores % ranks))
                numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
                numbers |= {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
                with theirs:
                    pipes = (theirs.fileno(), lifeline)
                    process = subprocess.Popen(
                        [sys.executable, "-c", _BOOT, folder, *map(str, [*pipes, *sys.path])],
                        env=os.environ | loopback_environment() | {k: str(v) for k, v in numbers.items()},
                        stdin=subprocess.DEVNULL if rank else None,
                        pass_fds=pipes,
                    )
                self._processes.append(process)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def _kill(self) -> None:
        for process in self._processes:
            process.kill()
        for process in self._processes:
            process.wait()

    def __exit__(self, *exception: Any) -> bool | None:
        self._kill()  # before their connections close, which they would report
        return super().__exit__(*exception)

    def run(
        self, fn: Callable[..., Result], *args: Any, timeout: float | None = None, last: bool = False
    ) -> list[Result]:
        """With `last`, ranks exit once done, so one that waits for a finished rank fails and does not hang."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        job = dumps((fn, args))
        for connection in self._connections:
            with suppress(ConnectionError):  # a rank that has died is reported below
                connection.send_bytes(job)
        running = dict(zip(self._connections, range(len(self._connections))))
        results: dict[int, Result] = {}
        stopped_polls = 0
        while running:
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"rank(s) {list(running.values())} did not finish within {timeout} seconds")
            if not (ready := wait(list(running), min(left, _GRACE_SECONDS))) and last:
                for rank in results:
                    self._connections[rank].close()
            stopped = [] if ready else [rank for rank in running.values() if self._is_stopped(rank)]
            if (stopped_polls := stopped_polls + 1 if stopped else 0) == _STOPPED_POLLS:
                raise RuntimeError(f"rank {stopped[0]} was stopped by a signal, and has not been continued")
            reports = {running[c]: self._report(running[c]) for c in list(running) if c in ready}
            if failures := [report for report in reports.values() if report[0] is not None]:
                raise min(failures, key=lambda report: report[0])[1]
            for rank, (_, result) in reports.items():
                results[rank] = result
                del running[self._connections[rank]]
        if last:
            self._let_exit(deadline)
        return [results[rank] for rank in sorted(results)]

    def _is_stopped(self, rank: int) -> bool:
        """A debugger's stop is reported to the debugger, and so does not count."""
        with suppress(ChildProcessError, AttributeError):  # it has ended, or the system has no waitid
            return os.waitid(os.P_PID, self._processes[rank].pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False

    def _report(self, rank: int) -> tuple[Any, Any]:
        """When the rank failed and why, or None and its result."""
        try:
            return loads(self._connections[rank].recv_bytes())
        except (EOFError, ConnectionError):
            code = self._processes[rank].wait()
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        # A rank that raises stays alive, so one that died is the cause of the others' errors.
        return float("-inf"), RuntimeError(f"rank {rank} {how}")

    def _let_exit(self, deadline: float) -> None:
        """A normal exit flushes the files that the function left open."""
        for connection in self._connections:
            connection.close()
        deadline = min(deadline, time.monotonic() + 30)
        for process in self._processes:
            with suppress(subprocess.TimeoutExpired):
                process.wait(max(0, deadline - time.monotonic()))
