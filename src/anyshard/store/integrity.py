"""Notices damage and change: the checksums of a file's tensors, and the stamp of a file that is being read."""

import os
from typing import NamedTuple

import xxhash

from anyshard.store.file_header import CHUNK_BYTES, CheckpointError


class Checksums:
    """Collects in `digests` the checksum of each chunk of each tensor. The bytes may come in pieces of any size."""

    def __init__(self) -> None:
        self.digests = bytearray()
        self._hasher = xxhash.xxh3_64()
        self._filled = 0  # bytes of the current chunk

    def update(self, data: memoryview) -> None:
        while data:
            room = CHUNK_BYTES - self._filled
            part, data = data[:room], data[room:]
            self._hasher.update(part)
            self._filled += len(part)
            if self._filled == CHUNK_BYTES:
                self.end_chunk()

    def end_chunk(self) -> None:
        """Closes the current chunk, even if it is short. Call this after each tensor, as no chunk spans two."""
        if self._filled:
            self.digests += self._hasher.digest()
            self._hasher.reset()
            self._filled = 0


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
