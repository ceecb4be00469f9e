"""File locks, by which jobs take turns."""

import fcntl
import time
import warnings

from anyshard.system.environment import timeout_seconds

_POLL_SECONDS = 0.02
_WARN_AFTER_SECONDS = 5


def wait_for_lock(descriptor: int, mode: int, name: object) -> bool:
    """Returns False where the file system has no locks. `name` says what is locked."""
    # Give up before the other ranks give up on this one, so that they learn the cause.
    deadline = time.monotonic() + 0.9 * timeout_seconds()
    polls = 0
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
        except OSError:
            return False
        if polls == _WARN_AFTER_SECONDS // _POLL_SECONDS:
            warnings.warn(f"waiting for another job to finish with {name}", stacklevel=1)
        polls += 1
    raise TimeoutError(f"another job has not finished with {name}")
