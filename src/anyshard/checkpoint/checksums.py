"""Computes the checksums of a file's tensors while they are written or streamed in."""

import xxhash

from anyshard.checkpoint.header import CHUNK_BYTES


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
