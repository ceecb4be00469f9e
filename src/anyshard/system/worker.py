"""The program that each process of a `ProcessPool` runs, and the reports that it sends back."""

import os
import pickle
import shutil
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any, NamedTuple


class Success(NamedTuple):
    """A rank's report that the function returned."""

    result: Any


class Failure(NamedTuple):
    """A rank's report that the function raised. The time tells the first error from those that it caused."""

    time: float
    error: BaseException


def _run_job(job: bytes) -> Any:
    fn, args = pickle.loads(job)
    return fn(*args)


def main(
    folder: str,
    channel: str,
    lifeline: str,
    run_job: Callable[[bytes], Any] = _run_job,
    dumps: Callable[[Any], bytes] = pickle.dumps,
    loads: Callable[[bytes], Any] = pickle.loads,
) -> None:
    """Runs jobs until the caller closes the connection. `channel` and `lifeline` are inherited file descriptors."""
    del sys.argv[1:]
    # Ctrl-C is for the caller to act on. Unlike a mask, a handler does not pass to the programs that a rank starts.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
    os.set_inheritable(int(channel), False)
    threading.Thread(target=_die_with_parent, args=(int(lifeline), folder), daemon=True).start()
    connection = Connection(int(channel))
    os.register_at_fork(after_in_child=connection.close)  # or a data loader's child would hide this rank's death
    with suppress(EOFError, ConnectionError):
        while True:
            job = connection.recv_bytes()
            try:
                report = dumps(Success(run_job(job)))
            except BaseException as error:
                report = dumps(Failure(time.monotonic(), _portable(error, lambda value: loads(dumps(value)))))
            for stream in (sys.stdout, sys.stderr):
                with suppress(OSError, ValueError, AttributeError):
                    stream.flush()
            connection.send_bytes(report)


def _die_with_parent(lifeline: int, folder: str) -> None:
    os.read(lifeline, 1)  # returns only when the parent's end closes
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def _portable(error: BaseException, round_trip: Callable[[Any], Any]) -> BaseException:
    """Returns the error in a form that the parent can unpickle, with this rank's traceback as a note."""
    note = f"Raised on rank {os.environ['RANK']}:\n{''.join(traceback.format_exception(error)).rstrip()}"
    try:
        copy = round_trip(error)
    except Exception:
        copy = None
    if not isinstance(copy, Exception) or str(copy) != str(error):
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(note)
    return copy
