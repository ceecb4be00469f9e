"""The checksums of a file's tensors, as their bytes go by."""

import xxhash

from anyshard.checkpoint.header import BLOCK_BYTES


class Checksums:
    """The checksum of each block of each tensor, from their bytes in pieces of any size."""

    def __init__(self) -> None:
        self.digests = bytearray()
        self._hasher, self._filled = xxhash.xxh3_64(), 0

    def update(self, data: memoryview) -> None:
        while data:
            part, data = data[: BLOCK_BYTES - self._filled], data[BLOCK_BYTES - self._filled :]
            self._hasher.update(part)
            self._filled += len(part)
            if self._filled == BLOCK_BYTES:
                self.end_tensor()

    def end_tensor(self) -> None:
        if self._filled:
            self.digests += self._hasher.digest()
            self._hasher.reset()
            self._filled = 0
