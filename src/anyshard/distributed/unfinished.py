"""Work that goes on in the background, and whose failure must fail the job even if nobody asks for its result."""

import atexit
import ctypes
import os
import traceback
from collections.abc import Callable

_waits: list[Callable[[], None]] = []


def require_at_exit(wait: Callable[[], None]) -> None:
    """`wait` returns once the work has ended, or raises an error that nobody has seen."""
    _waits.append(wait)


def wait_for_all() -> None:
    for wait in _waits:
        wait()


@atexit.register
def _fail_the_process(process: int = os.getpid()) -> None:
    try:
        if process == os.getpid():  # and not a child that it forked
            wait_for_all()
    except Exception:
        traceback.print_exc()
        # Python's handlers cannot set the status. C's run later, once Python has flushed the program's files.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)
