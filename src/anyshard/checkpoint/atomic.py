"""Replaces a file in one step, so that a kill or a full disk leaves the old one whole."""

import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from anyshard.checkpoint.paths import Place, Url

TEMPORARY_NAMES = r"\.anyshard-[0-9a-f]{16}\.tmp"


def replacing(place: Place) -> AbstractContextManager[BinaryIO]:
    """Yields a new file to write. If the block ends without an error, that file takes the place of the old one."""
    return place.replacing() if isinstance(place, Url) else _replacing_path(place)


def touch(place: Place) -> None:
    with replacing(place):
        pass


@contextmanager
def _replacing_path(path: Path) -> Iterator[BinaryIO]:
    if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a device; for a folder, open raises
        with open(path, "wb", buffering=0) as file:
            yield file
        return
    target = Path(path).resolve()
    temporary = f".anyshard-{secrets.token_hex(8)}.tmp"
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
    """Opens a new file in `folder`, and returns its descriptor and whether it has `name` yet.

    Where the system allows, the file has no name until it is complete, so a kill leaves nothing behind.
    """
    if hasattr(os, "O_TMPFILE") and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(".", os.O_TMPFILE | os.O_WRONLY, 0o666, dir_fd=folder), False
    return os.open(name, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666, dir_fd=folder), True
