"""Where an engine runs: on a thread of this process, or on ranks that this process starts."""

import os
import signal
import threading
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from typing import Any, Protocol

from torch.distributed.device_mesh import DeviceMesh

from anyshard._progress import Progress
from anyshard.distributed import context_of, init
from anyshard.distributed.launch import Workers
from anyshard.engine.commands import Command, EngineInfo, Update
from anyshard.engine.loading import load_engine, load_follower
from anyshard.engine.settings import Settings


class Listener(Protocol):
    """Hears from an engine, on one of the driver's threads."""

    def on_updates(self, updates: list[Update]) -> None: ...

    def on_failure(self, error: BaseException) -> None:
        """The engine has ended, and will give no more updates."""


class Driver(Protocol):
    info: EngineInfo
    commands: SimpleQueue[Command]  # which even a finalizer may put to

    def close(self) -> None: ...


class ThreadDriver:
    """Runs the only rank, or the first of a mesh whose other ranks call `follow`."""

    def __init__(
        self, settings: Settings, tokenizer: Any, mesh: DeviceMesh | None, listener: Listener, progress: Progress
    ) -> None:
        engine = load_engine(settings, tokenizer, mesh, progress)
        self.info = engine.info
        self.commands: SimpleQueue[Command] = SimpleQueue()
        # The engine's own thread would notice a loss only once its step is done.
        engine.watch.on_loss(lambda loss: listener.on_failure(RuntimeError(loss)))

        def serve() -> None:
            try:
                engine.serve(self.commands, listener.on_updates)
            except BaseException as error:
                listener.on_failure(error)

        self._thread = _start_thread(serve)

    def close(self) -> None:
        self.commands.put(None)
        _join(self._thread)


def follow(settings: Settings, mesh: DeviceMesh) -> None:
    """Does the work of a rank other than the first, until the engine stops."""
    with warnings.catch_warnings(action="ignore"):  # the first rank has the same to say
        work = load_follower(settings, mesh)
    work()


class ProcessDriver:
    """Starts a process for each rank, and talks to the first through a pipe."""

    def __init__(self, settings: Settings, listener: Listener, progress: Progress) -> None:
        self.commands: SimpleQueue[Command] = SimpleQueue()
        self._pipe, theirs = Pipe()
        with theirs:
            descriptor = theirs.fileno()
            self._workers = Workers(len(settings.shares), first_rank_descriptors=[descriptor], cores=settings.cores)
        self._error: BaseException = RuntimeError("the engine has stopped")
        self._watcher = _start_thread(lambda: self._watch(settings, descriptor))
        try:
            self.info = self._wait_until_loaded(progress)
        except BaseException:
            self.close()
            self._pipe.close()
            raise
        _start_thread(lambda: self._relay(listener))

    def _watch(self, settings: Settings, descriptor: int) -> None:
        """Ends all ranks once one fails. The pipe then closes too."""
        try:
            self._workers.run(_run_rank, settings, descriptor)
        except BaseException as error:
            self._error = error
        finally:
            self._workers.close()

    def _receive(self) -> Any:
        try:
            return self._pipe.recv()
        except (EOFError, OSError):
            self._watcher.join()
            raise self._error from None

    def _wait_until_loaded(self, progress: Progress) -> EngineInfo:
        while not isinstance(message := self._receive(), EngineInfo):
            if isinstance(message, str):
                warnings.warn(message, stacklevel=5)
            else:
                progress(*message)
        return message

    def _relay(self, listener: Listener) -> None:
        sender = _start_thread(self._send_commands)
        try:
            while True:
                listener.on_updates(self._receive())
        except BaseException as error:
            listener.on_failure(error)
        self.commands.put(None)
        sender.join()
        self._pipe.close()

    def _send_commands(self) -> None:
        with suppress(OSError):
            for command in iter(self.commands.get, None):
                self._pipe.send(command)

    def close(self) -> None:
        self._workers.kill()
        _join(self._watcher)


def _run_rank(settings: Settings, descriptor: int) -> None:
    """What each process of a `ProcessDriver` does."""
    import transformers

    # A service manager sends this to every process. The caller may want to finish its requests, and ranks end with it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    transformers.logging.set_verbosity_error()
    mesh = init()
    if context_of(mesh).rank > 0:
        transformers.logging.disable_progress_bar()
        follow(settings, mesh)
        return
    pipe = Connection(os.dup(descriptor))
    tokenizer = settings.folder.tokenizer() if settings.folder.has_tokenizer() else None
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: pipe.send(str(message))
        engine = load_engine(settings, tokenizer, mesh, lambda *report: pipe.send(report))
    pipe.send(engine.info)
    commands: SimpleQueue[Command] = SimpleQueue()
    _start_thread(lambda: _receive_commands(pipe, commands))
    engine.serve(commands, pipe.send)


def _receive_commands(pipe: Connection, commands: SimpleQueue[Command]) -> None:
    with suppress(EOFError, OSError):
        while True:
            commands.put(pipe.recv())
    commands.put(None)


def _start_thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="anyshard engine", daemon=True)
    thread.start()
    return thread


def _join(thread: threading.Thread) -> None:
    if thread is not threading.current_thread():  # where the garbage collector may have run
        thread.join()
