"""Runs a function on local ranks, and ends them all when one fails."""

import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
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
            self._threads = self.enter_context(ThreadPoolExecutor(ranks))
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
        # The ranks inherit the mask, so Ctrl-C cannot reach one before it is ready to ignore it.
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
        watch, job = _Watch(self._processes, timeout), dumps((fn, args))
        running = {self._threads.submit(self._call, rank, job): rank for rank in range(len(self._processes))}
        results: dict[int, Result] = {}
        while running:
            if not (done := wait(running, watch.patience(), FIRST_COMPLETED).done):
                watch.check(sorted(running.values()))
                for rank in results if last else ():
                    self._connections[rank].close()
            reports = {running[each]: self._outcome(running[each], each.result()) for each in done}
            running = {each: rank for each, rank in running.items() if each not in done}
            if failures := [report for report in reports.values() if report[0] is not None]:
                raise min(failures, key=lambda report: report[0])[1]
            results |= {rank: result for rank, (_, result) in reports.items()}
        if last:
            self._let_exit(watch)
        return [results[rank] for rank in sorted(results)]

    def _call(self, rank: int, job: bytes) -> bytes | None:
        """The rank's report, unless it dies. This runs on a thread, as a stopped rank would block it."""
        with suppress(EOFError, OSError):
            self._connections[rank].send_bytes(job)
            return self._connections[rank].recv_bytes()
        return None

    def _outcome(self, rank: int, report: bytes | None) -> tuple[Any, Any]:
        """When the rank failed and why, or None and its result."""
        if report is not None:
            return loads(report)
        code = self._processes[rank].wait()
        name = next((each.name for each in signal.Signals if each == -code), f"signal {-code}")
        how = f"was killed by {name}" if code < 0 else f"exited with status {code}"
        # A rank that raises stays alive, so one that died is the cause of the others' errors.
        return float("-inf"), RuntimeError(f"rank {rank} {how}")

    def _let_exit(self, watch: "_Watch") -> None:
        """A normal exit flushes the files that the function left open, and waits for its threads."""
        for connection in self._connections:
            connection.close()
        for rank, process in enumerate(self._processes):
            while process.poll() is None:
                try:
                    process.wait(watch.patience())
                except subprocess.TimeoutExpired:
                    watch.check([rank])


class _Watch:
    """Gives up on ranks that run past their time, or that stay stopped."""

    def __init__(self, processes: list[subprocess.Popen[bytes]], timeout: float | None) -> None:
        self._processes, self._timeout, self._stopped_polls = processes, timeout, 0
        self._deadline = time.monotonic() + (float("inf") if timeout is None else timeout)

    def patience(self) -> float:
        return max(0, min(self._deadline - time.monotonic(), _GRACE_SECONDS))

    def check(self, ranks: list[int]) -> None:
        if not self.patience():
            raise TimeoutError(f"rank(s) {ranks} did not finish within {self._timeout} seconds")
        stopped = [rank for rank in ranks if self._is_stopped(rank)]
        self._stopped_polls = self._stopped_polls + 1 if stopped else 0
        if self._stopped_polls == _STOPPED_POLLS:
            raise RuntimeError(f"rank {stopped[0]} was stopped by a signal, and has not been continued")

    def _is_stopped(self, rank: int) -> bool:
        """A debugger's stop is reported to the debugger, and so does not count."""
        with suppress(ChildProcessError, AttributeError):  # it has ended, or the system has no waitid
            return os.waitid(os.P_PID, self._processes[rank].pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT) is not None
        return False
