"""Starts the processes of an executor whose ranks are all on this host."""

import os
import signal
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import wait
from contextlib import ExitStack, contextmanager
from multiprocessing.connection import Connection, Pipe
from typing import Any

from anyshard._progress import Progress
from anyshard.backends.protocol import Backend
from anyshard.engine.executor import Executor
from anyshard.engine.ranks import follow, lead
from anyshard.engine.settings import Settings
from anyshard.system.background import in_background
from anyshard.system.numa import pinned
from anyshard.system.process_pool import ProcessPool
from anyshard.system.resources import allowed_cores, usable_threads, within_quota
from anyshard.transport.groups import LocalGroup, new_channel_file

_VERDICT_SECONDS = 2.0


class RankProcesses:
    """Runs a function on each rank of a pool, and ends them all once one fails."""

    def __init__(self, pool: ProcessPool, fn: Callable[..., None], *args: Any) -> None:
        self.pool, self._is_dismissed = pool, False
        self._ended = in_background(lambda: self._run(fn, *args))

    def _run(self, fn: Callable[..., None], *args: Any) -> Exception | None:
        try:
            with self.pool:
                self.pool.run(_ignoring_sigterm, fn, *args)
        except Exception as error:
            traceback.clear_frames(error.__traceback__)  # they hold the weights' files, in a cycle
            return None if self._is_dismissed else error
        return None

    def on_loss(self, callback: Callable[[str], object]) -> None:
        self._ended.add_done_callback(lambda ended: ended.result() and callback(str(ended.result())))

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Ends the ranks on any error, and raises its cause in place of that of a broken connection."""
        try:
            yield
        except BaseException as error:
            is_result = isinstance(error, (EOFError, ConnectionError, RuntimeError))
            cause = self._ended.result() if is_result and wait([self._ended], _VERDICT_SECONDS).done else None
            self._kill()
            raise cause or error from error.__cause__

    @contextmanager
    def keeping(self) -> Iterator[None]:
        with self.loading():
            yield
        self._kill()

    def _kill(self) -> None:
        self._is_dismissed = True
        self.pool.kill()
        self._ended.result()


def _ignoring_sigterm(fn: Callable[..., None], *args: Any) -> None:
    # A service manager sends this to every process. The caller may want to finish its requests, and ranks end with it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    fn(*args)


def start_native_ranks(settings: Settings, backends: Sequence[Backend], progress: Progress) -> Executor:
    """This process is rank 0. The others inherit the open files of the weights, and import no torch."""
    size, files = len(settings.shares), [each for backend in backends for each in backend.descriptors]
    spins = size <= within_quota(len(allowed_cores()))
    ours, theirs = zip(*(Pipe() for _ in range(1, size)))
    with ExitStack() as stack:
        stack.callback(os.close, channel := new_channel_file(size))
        ours = tuple(map(stack.enter_context, ours))
        with ExitStack() as only_theirs:
            ends = [only_theirs.enter_context(each).fileno() for each in theirs]
            pool = ProcessPool(size, lambda rank: [ends[rank - 1], channel, *files], settings.cores, first_rank=1)
        processes = RankProcesses(pool, _follow, settings, backends, ends, channel, spins)
        world = LocalGroup(0, size, ours, channel, spins)
        with processes.loading(), pinned(cores := settings.cores[0] if settings.cores else None):
            executor = lead(settings, backends, world, pool.threads[0], progress)
        weakref.finalize(executor, stack.pop_all().close)
    executor.monitors, executor.cores = [processes, *executor.monitors], cores
    return executor


def _follow(settings: Settings, backends: Sequence[Backend], ends: list[int], channel: int, spins: bool) -> None:
    rank = int(os.environ["RANK"])
    world = LocalGroup(rank, len(settings.shares), [Connection(ends[rank - 1])], channel, spins)
    follow(settings, backends, world, usable_threads())
