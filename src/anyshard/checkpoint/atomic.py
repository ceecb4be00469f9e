"""Writes beside what is stored, so that a kill, a full disk or a second job leaves that whole."""

import fcntl
import os
import secrets
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

TEMPORARY_NAMES = r"\.anyshard-[0-9a-f]{16}\.tmp"


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device; for a folder, open raises
        with open(path, "wb", buffering=0) as file:
            yield file
        return
    target, temporary = Path(path).resolve(), f".anyshard-{secrets.token_hex(8)}.tmp"
    folder = os.open(target.parent, os.O_RDONLY | os.O_DIRECTORY)
    try:
        descriptor, has_name = _create(folder, temporary)
        with open(descriptor, "wb", buffering=0) as file:
            with suppress(FileNotFoundError):
                os.fchmod(descriptor, stat.S_IMODE(target.stat().st_mode))
            yield file
            os.fsync(descriptor)
            if not has_name:
                os.link(f"/proc/self/fd/{descriptor}", temporary, dst_dir_fd=folder)
        os.replace(temporary, target.name, src_dir_fd=folder, dst_dir_fd=folder)
        os.fsync(folder)
    except OSError as error:
        if error.errno and error.filename in (None, temporary):
            error.filename = os.fspath(path)
        raise
    finally:
        with suppress(OSError):
            os.unlink(temporary, dir_fd=folder)
        os.close(folder)


def _create(folder: int, name: str) -> tuple[int, bool]:
    """Where the system allows, the file has no name until it is complete, and a kill leaves nothing behind."""
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=folder), False
    return os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666, dir_fd=folder), True


@contextmanager
def locked(directory: Path, mode: int) -> Iterator[None]:
    """Makes two jobs take turns, so that neither clears away files that the other needs."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, mode)
        if not os.path.samestat(os.fstat(descriptor), os.stat(directory)):
            raise FileNotFoundError(f"{directory} was removed while this job waited for it")
        yield
    finally:
        os.close(descriptor)


@contextmanager
def staging_folder(parent: Path, purpose: str) -> Iterator[Path]:
    """An empty hidden folder, which is removed afterwards. One that a killed job left behind is removed first."""
    parent.mkdir(parents=True, exist_ok=True)
    home = parent / f".anyshard-{purpose}.partial"
    while True:
        home.mkdir(exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(home, fcntl.LOCK_EX))
            except FileNotFoundError:  # another job has finished with it
                continue
            stack.callback(shutil.rmtree, home, ignore_errors=True)
            shutil.rmtree(folder := home / "files", ignore_errors=True)
            folder.mkdir()
            yield folder
            return


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
