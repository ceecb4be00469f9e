"""Reads and verifies one file's tensors: in order from a stream, or any part of them from a path."""

import os
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any, Self

import torch
import xxhash
from torch import Tensor

from anyshard._buffers import SLAB_BYTES, allocate, copyable, is_raw, memory_of, prefault, slabs
from anyshard.checkpoint.checksums import Checksums
from anyshard.checkpoint.header import BLOCK_BYTES, CheckpointError, Entry, read_header
from anyshard.checkpoint.streams import Source
from anyshard.layout import Box, Shape, whole
from anyshard.tensor import take_box

_kept = threading.local()


def _scratch(shape: Shape, dtype: torch.dtype) -> Tensor:
    """Room for one slab, until the next call. With one allocation for each, malloc may keep many."""
    if not hasattr(_kept, "slab"):
        with torch.inference_mode(False):
            _kept.slab = allocate((SLAB_BYTES,), torch.uint8)
    return _kept.slab[: prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _mismatch(source: str, name: str) -> CheckpointError:
    return CheckpointError(f"{source} is damaged: the tensor {name} does not match its checksum")


class StreamReader:
    def __init__(self, stream: Any) -> None:
        self._source, self._checksums = Source(stream), Checksums()
        # Fresh pages take longer to get than to fill, so a thread fetches them a little ahead.
        self._helper = ThreadPoolExecutor(1)
        self.source = self._source.name
        self.header = read_header(self._source.read, self.source)

    def read_next(self, name: str, destination: Tensor) -> None:
        for slab in [destination] if is_raw(destination) else slabs(copyable(destination)):
            buffer = slab if is_raw(slab) else _scratch(tuple(slab.shape), slab.dtype)
            data, window = memory_of(buffer), 2 * SLAB_BYTES
            for start in range(0, len(data), 2 * BLOCK_BYTES):
                if start % window == 0 and len(data) - start > window // 4:
                    self._helper.submit(prefault, data[start + window // 4 : start + window])
                self._source.read_into(part := data[start : start + 2 * BLOCK_BYTES], f"the tensor {name}")
                self._checksums.update(part)
            if buffer is not slab:
                slab.copy_(buffer)
        self._checksums.end_tensor()

    def finish(self) -> None:
        self._helper.shutdown()
        if not self.header.is_verified:
            return
        stored, found = bytearray(len(self._checksums.digests)), self._checksums.digests
        self._source.read_into(memoryview(stored), "its checksums")
        for name, entry in self.header.entries.items() if stored != found else ():
            part = slice(8 * entry.first_block, 8 * (entry.first_block + entry.blocks))
            if stored[part] != found[part]:
                raise _mismatch(self.source, name)


class FileReader:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.source = os.fspath(path)
        self._file = open(path, "rb", buffering=0)  # noqa: SIM115
        self._threads = ThreadPoolExecutor(min(8, torch.get_num_threads()))
        self._last_block: tuple[int, memoryview] = (-1, memoryview(b""))
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def _open(self) -> None:
        if not (size := os.fstat(self._file.fileno()).st_size):
            raise CheckpointError(f"{self.source} is empty")
        self.header = header = read_header(Source(self._file).read, self.source)
        if size < header.file_bytes:
            raise CheckpointError(f"{self.source} is cut short: it has {size:,} of {header.file_bytes:,} bytes")
        if size > header.file_bytes:
            raise CheckpointError(
                f"{self.source} has {size - header.file_bytes:,} bytes after its end. If it holds several "
                "objects, open it and load them one at a time"
            )
        self._digests = bytearray(8 * header.blocks * header.is_verified)
        self._fetch(memoryview(self._digests), header.data_bytes)
        self.digest = xxhash.xxh3_64_hexdigest(self._digests)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fetch(self, buffer: memoryview, offset: int) -> None:
        while buffer:
            if not (count := os.preadv(self._file.fileno(), [buffer], self.header.data_start + offset)):
                raise CheckpointError(f"{self.source} was cut short while it was being read")
            buffer, offset = buffer[count:], offset + count

    def _read_block(self, name: str, entry: Entry, block: int, buffer: memoryview) -> None:
        self._fetch(buffer, entry.start + block * BLOCK_BYTES)
        at = 8 * (entry.first_block + block)
        if self.header.is_verified and xxhash.xxh3_64_digest(buffer) != self._digests[at : at + 8]:
            raise _mismatch(self.source, name)

    def _read_range(self, name: str, buffer: memoryview, offset: int) -> None:
        entry = self.header.entries[name]
        while buffer:
            block, skipped = divmod(offset, BLOCK_BYTES)
            length = min(BLOCK_BYTES, entry.nbytes - block * BLOCK_BYTES)
            count = min(length - skipped, len(buffer))
            if count == length:
                self._read_block(name, entry, block, buffer[:count])
            else:  # only a whole block can be verified, and the next read may well want the rest of it
                number, data = self._last_block
                if number != entry.first_block + block:
                    self._read_block(name, entry, block, data := memoryview(bytearray(length)))
                    self._last_block = entry.first_block + block, data
                buffer[:count] = data[skipped : skipped + count]
            buffer, offset = buffer[count:], offset + count

    def _read_bytes(self, name: str, destination: Tensor, offset: int) -> None:
        buffer = memory_of(destination)
        step = SLAB_BYTES // 4

        def read_step(at: int) -> None:
            self._read_range(name, buffer[at : at + step], offset + at)

        for _ in (self._threads.map if len(buffer) > 2 * step else map)(read_step, range(0, len(buffer), step)):
            pass

    def read(self, name: str, destination: Tensor, box: Box | None = None) -> None:
        """Fills `destination` with the tensor, or with its elements in `box`."""
        shape = self.header.entries[name].shape
        if box is None and is_raw(destination):
            self._read_bytes(name, destination, 0)
        elif destination.numel():
            self._read_box(name, copyable(destination), box or whole(shape), shape, 0)

    def _read_box(self, name: str, destination: Tensor, box: Box, shape: Shape, offset: int) -> None:
        if not shape:
            destination, box, shape = destination[None], [[(0, 1)]], (1,)
        row_bytes, done = prod(shape[1:]) * destination.element_size(), 0
        is_direct = is_raw(destination) and destination.shape[1:] == shape[1:]
        for start, stop in box[0]:
            step = stop - start if is_direct else max(1, SLAB_BYTES // row_bytes)
            for first in range(start, stop, step):
                part, at = destination[done : (done := done + min(step, stop - first))], offset + first * row_bytes
                if is_direct:
                    self._read_bytes(name, part, at)
                elif len(shape) > 1 and row_bytes > 4 * BLOCK_BYTES:  # long rows are worth reading in part
                    for index, row in enumerate(part):
                        self._read_box(name, row, box[1:], shape[1:], at + index * row_bytes)
                else:
                    self._read_bytes(name, rows := _scratch((len(part), *shape[1:]), part.dtype), at)
                    part.copy_(take_box(rows, [[(0, len(rows))], *box[1:]]))

    def verify(self) -> Iterator[int]:
        """Reads every byte, and yields how many as it goes."""
        buffer = memoryview(bytearray(SLAB_BYTES))
        for name, entry in self.header.entries.items():
            for offset in range(0, entry.nbytes, SLAB_BYTES):
                self._read_range(name, part := buffer[: entry.nbytes - offset], offset)
                yield len(part)
