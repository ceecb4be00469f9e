"""Notices a file that is written to, or replaced, while it is read."""

import os
from typing import NamedTuple

from anyshard.checkpoint.header import CheckpointError


class Stamp(NamedTuple):
    """It leaves out the time of the last change of status, which renaming or linking the file changes too."""

    device: int
    inode: int
    size: int
    written_ns: int

    @staticmethod
    def of(file: int | os.PathLike[str]) -> "Stamp":
        status = os.stat(file)
        return Stamp(status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)

    def require(self, file: int | os.PathLike[str], source: str) -> None:
        if Stamp.of(file) != self:
            raise CheckpointError(f"{source} changed while it was being read")
