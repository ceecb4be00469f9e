"""Locks and stages writes to a directory, which a killed job may have used before or another may be using now."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from anyshard.checkpoint.paths import Place, Url
from anyshard.store.model_files import refuse_url
from anyshard.system.locks import wait_for_lock

STAGING_NAME = ".anyshard-partial"


@contextmanager
def locked(directory: Place, *, shared: bool = False) -> Iterator[bool]:
    """Locks a directory, so that jobs take turns. Yields False where the file system has no locks."""
    if isinstance(directory, Url):
        yield False
        return
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        yield wait_for_lock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX, directory)
    finally:
        os.close(descriptor)


@contextmanager
def staging_in(directory: Path) -> Iterator[Path]:
    """Yields an empty hidden folder for files on their way into `directory`, in place of any that a kill left."""
    refuse_url(directory)
    directory.mkdir(parents=True, exist_ok=True)
    with locked(directory), ExitStack() as stack:
        staging = directory / STAGING_NAME
        shutil.rmtree(staging, ignore_errors=True)
        stack.callback(shutil.rmtree, staging, ignore_errors=True)
        staging.mkdir()
        yield staging


def publish(staging: Path, index: str) -> None:
    """Moves the staged files into place. `index`, which names the others, goes last, once they are on disk."""
    files = [path for path in staging.rglob("*") if not path.is_dir()]
    for path in sorted(files, key=lambda path: path.name == index):
        target = staging.parent / path.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        _sync(path)
        if path.name == index:
            _sync(target.parent)
        path.replace(target)
    _sync(staging.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
