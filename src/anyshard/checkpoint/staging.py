"""Writing into a directory that a killed job has used before, or that another is using now."""

import fcntl
import os
import shutil
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from anyshard.comm.settings import timeout_seconds

STAGING_NAME = ".anyshard-partial"
_POLL_SECONDS = 0.02


@contextmanager
def locked(directory: Path, *, shared: bool = False) -> Iterator[bool]:
    """Makes jobs take turns. Yields False where the file system has no locks."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield _lock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, directory)
    finally:
        os.close(descriptor)


def _lock(descriptor: int, mode: int, directory: Path) -> bool:
    # Sooner than the other ranks give up on this one, so that they learn the cause.
    deadline, polls = time.monotonic() + 0.9 * timeout_seconds(), count()
    while time.monotonic() < deadline:
        try:
            fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            time.sleep(_POLL_SECONDS)
        except OSError:
            return False
        if next(polls) == 5 // _POLL_SECONDS:
            warnings.warn(f"waiting for another job to finish with {directory}", stacklevel=1)
    raise TimeoutError(f"another job has not finished with {directory}")


@contextmanager
def staging_in(directory: Path) -> Iterator[Path]:
    """An empty hidden folder for files on their way into `directory`. It replaces one that a kill left behind."""
    directory.mkdir(parents=True, exist_ok=True)
    with locked(directory), ExitStack() as stack:
        shutil.rmtree(staging := directory / STAGING_NAME, ignore_errors=True)
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        staging.mkdir()
        yield staging


def publish(staging: Path, index: str) -> None:
    """Moves the staged files into place. The one that names the others goes last, once they are on disk."""
    for path in sorted(staging.iterdir(), key=lambda path: path.name == index):
        _sync(path)
        if path.name == index:
            _sync(staging.parent)
        path.replace(staging.parent / path.name)
    _sync(staging.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
