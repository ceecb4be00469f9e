"""Reads and verifies one file's tensors: in order from a stream, or any part of them from a path."""

import os
import socket
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from math import prod
from typing import Any, NamedTuple, Self

import torch
import xxhash
from torch import Tensor

from anyshard._buffers import SLAB_BYTES, allocate, copyable, dtype_named, is_raw, memory_of, prefault, slabs
from anyshard.checkpoint.paths import Place, Url, open_to_read
from anyshard.checkpoint.streams import Source
from anyshard.layout import Box, Indices, Selection, Shape, positions_in, whole
from anyshard.store.file_header import CHECKSUM_BYTES, CHUNK_BYTES, CheckpointError, Entry, read_header
from anyshard.store.integrity import Checksums, Stamp
from anyshard.tensor import take_box

_STREAM_STEP_BYTES = 2 * CHUNK_BYTES  # read from a stream at a time, and hashed while still in cache
_PREFAULT_WINDOW_BYTES = 2 * SLAB_BYTES
_PREFAULT_LEAD_BYTES = _PREFAULT_WINDOW_BYTES // 4  # the start of each window, which the reader faults in itself
_TASK_BYTES = SLAB_BYTES // 4  # read from a file by one thread at a time
_LONG_ROW_BYTES = 4 * CHUNK_BYTES  # a longer row is worth reading in part
_MAX_THREADS = 8

_per_thread = threading.local()


def _scratch(shape: Shape, dtype: torch.dtype) -> Tensor:
    """Returns a temporary tensor of at most one slab, which is valid until this thread's next call.

    The memory is reused because malloc may hold on to many slabs if each is allocated anew.
    """
    if not hasattr(_per_thread, "slab"):
        with torch.inference_mode(False):
            _per_thread.slab = allocate((SLAB_BYTES,), torch.uint8)
    return _per_thread.slab[: prod(shape) * dtype.itemsize].view(dtype).view(shape)


def _mismatch(source: str, name: str) -> CheckpointError:
    return CheckpointError(f"{source} is damaged: the tensor {name} does not match its checksum")


def read_at(descriptor: int, buffer: memoryview, offset: int, stamp: Stamp, source: str) -> None:
    """Fills `buffer` from `offset` in an open file, which must still have this stamp. `source` is for errors."""
    while buffer:
        count = os.preadv(descriptor, [buffer], offset)
        if not count:
            raise CheckpointError(f"{source} was cut short while it was being read")
        buffer = buffer[count:]
        offset += count
    stamp.require(descriptor, source)


def file_identity(descriptor: int) -> str:
    """Text that two open files share only if they are one and the same, and unchanged."""
    status = os.fstat(descriptor)
    return f"{socket.gethostname()}:{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_ctime_ns}"


class StreamReader:
    """Reads one object's tensors from a stream, in the header's order. Only `finish` verifies them."""

    def __init__(self, stream: Any) -> None:
        self._source = Source(stream)
        self._checksums = Checksums()
        # Fresh pages take longer to get than to fill, so a thread fetches them a little ahead.
        self._prefaulter = ThreadPoolExecutor(1)
        self.source = self._source.name
        self.header = read_header(self._source.read, self.source, dtype_named)

    def read_next(self, name: str, destination: Tensor) -> None:
        """Fills `destination` with the next tensor. `name` is for error messages."""
        parts = [destination] if is_raw(destination) else slabs(copyable(destination))
        for part in parts:
            if is_raw(part):
                self._read_bytes(name, memory_of(part))
            else:
                buffer = _scratch(tuple(part.shape), part.dtype)
                self._read_bytes(name, memory_of(buffer))
                part.copy_(buffer)
        self._checksums.end_chunk()

    def _read_bytes(self, name: str, buffer: memoryview) -> None:
        for start in range(0, len(buffer), _STREAM_STEP_BYTES):
            if start % _PREFAULT_WINDOW_BYTES == 0 and len(buffer) - start > _PREFAULT_LEAD_BYTES:
                ahead = buffer[start + _PREFAULT_LEAD_BYTES : start + _PREFAULT_WINDOW_BYTES]
                self._prefaulter.submit(prefault, ahead)
            step = buffer[start : start + _STREAM_STEP_BYTES]
            self._source.read_into(step, f"the tensor {name}")
            self._checksums.update(step)

    def finish(self) -> None:
        """Reads the checksums that follow the tensors, and raises if a tensor does not match them."""
        self._prefaulter.shutdown()
        if not self.header.is_verified:
            return
        computed = self._checksums.digests
        stored = bytearray(len(computed))
        self._source.read_into(memoryview(stored), "its checksums")
        if stored == computed:
            return
        for name, entry in self.header.entries.items():
            start = CHECKSUM_BYTES * entry.first_chunk
            stop = start + CHECKSUM_BYTES * entry.chunks
            if stored[start:stop] != computed[start:stop]:
                raise _mismatch(self.source, name)


class _CachedChunk(NamedTuple):
    number: int  # counted over all the file's tensors
    data: memoryview


class FileReader:
    """Reads any part of any tensor of a file, and verifies each chunk that it touches."""

    def __init__(self, place: Place) -> None:
        self.source, self._is_local = str(place), not isinstance(place, Url)
        self._file = open_to_read(place)
        self._stamp = Stamp.of(self._file.fileno()) if self._is_local else None
        # A remote file has one position, so one thread reads it.
        self._threads = ThreadPoolExecutor(min(_MAX_THREADS, torch.get_num_threads()) if self._is_local else 1)
        self._last_chunk = _CachedChunk(-1, memoryview(b""))
        try:
            self._read_header_and_checksums()
        except BaseException:
            self.close()
            raise

    def _read_header_and_checksums(self) -> None:
        size = self._file.seek(0, os.SEEK_END)
        self._file.seek(0)
        if not size:
            raise CheckpointError(f"{self.source} is empty")
        self.header = header = read_header(Source(self._file).read, self.source, dtype_named)
        if size < header.file_bytes:
            raise CheckpointError(f"{self.source} is cut short: it has {size:,} of {header.file_bytes:,} bytes")
        if size > header.file_bytes:
            raise CheckpointError(
                f"{self.source} has {size - header.file_bytes:,} bytes after its end. If it holds several "
                "objects, open it and load them one at a time"
            )
        self._digests = bytearray(header.checksum_bytes)
        self._fetch(memoryview(self._digests), header.data_bytes)
        self.digest = xxhash.xxh3_64_hexdigest(self._digests)

    def identity(self) -> str:
        """Text that two readers share only if they read the same tensors: by the checksums, or as one file."""
        if self.header.is_verified:
            return xxhash.xxh3_128_hexdigest(repr(self.header.entries).encode() + self._digests)
        return file_identity(self._file.fileno())

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fetch(self, buffer: memoryview, offset: int) -> None:
        """Fills `buffer` from `offset` in the file's data, without verifying it."""
        if self._stamp:
            read_at(self._file.fileno(), buffer, self.header.data_start + offset, self._stamp, self.source)
        else:
            self._file.seek(self.header.data_start + offset)
            Source(self._file).read_into(buffer, "its tensors")

    def _read_chunk(self, name: str, entry: Entry, chunk: int, buffer: memoryview) -> None:
        """Reads and verifies one whole chunk of a tensor."""
        self._fetch(buffer, entry.start + chunk * CHUNK_BYTES)
        start = CHECKSUM_BYTES * (entry.first_chunk + chunk)
        if self.header.is_verified and xxhash.xxh3_64_digest(buffer) != self._digests[start : start + CHECKSUM_BYTES]:
            raise _mismatch(self.source, name)

    def _read_range(self, name: str, buffer: memoryview, offset: int) -> None:
        """Fills `buffer` from `offset` in a tensor's bytes."""
        entry = self.header.entries[name]
        while buffer:
            chunk, skipped = divmod(offset, CHUNK_BYTES)
            chunk_bytes = min(CHUNK_BYTES, entry.nbytes - chunk * CHUNK_BYTES)
            count = min(chunk_bytes - skipped, len(buffer))
            if count == chunk_bytes:
                self._read_chunk(name, entry, chunk, buffer[:count])
            else:  # only a whole chunk can be verified, and the next read may well want the rest of it
                cached = self._last_chunk  # looked up once, as other threads may replace it
                if cached.number != entry.first_chunk + chunk:
                    cached = _CachedChunk(entry.first_chunk + chunk, memoryview(bytearray(chunk_bytes)))
                    self._read_chunk(name, entry, chunk, cached.data)
                    self._last_chunk = cached
                buffer[:count] = cached.data[skipped : skipped + count]
            buffer = buffer[count:]
            offset += count

    def _read_bytes(self, name: str, destination: Tensor, offset: int) -> None:
        """Fills a contiguous CPU tensor from `offset` in a tensor's bytes, on several threads if it is large."""
        buffer = memory_of(destination)

        def read_from(start: int) -> None:
            self._read_range(name, buffer[start : start + _TASK_BYTES], offset + start)

        starts = range(0, len(buffer), _TASK_BYTES)
        if len(buffer) > 2 * _TASK_BYTES:
            list(self._threads.map(read_from, starts))  # waits for the tasks, and raises their errors
        else:
            for start in starts:
                read_from(start)

    def read(self, name: str, destination: Tensor, box: Box | None = None) -> None:
        """Fills `destination` with the tensor, or with its elements in `box`."""
        shape = self.header.entries[name].shape
        if box is None and is_raw(destination):
            self._read_bytes(name, destination, 0)
        elif destination.numel():
            self._read_box(name, copyable(destination), box or whole(shape), shape, 0)

    def read_selection(self, name: str, destination: Tensor, selection: Selection | None) -> None:
        """As `read`. Periodic indices are picked out of slabs of whole rows, as listing them would take longer."""
        if selection is None or not any(indices.is_periodic for indices in selection):
            self.read(name, destination, None if selection is None else [each.ranges() for each in selection])
            return
        row_shape, span = self.header.entries[name].shape[1:], selection[0].span
        rows_per_slab = max(1, SLAB_BYTES // max(1, prod(row_shape) * destination.element_size()))
        rows_done = 0
        for start in span[::rows_per_slab]:
            stop = min(start + rows_per_slab, span.stop)
            wanted = positions_in(Indices.of_slice(start, stop), selection[0])
            if wanted.total:
                rows = allocate((stop - start, *row_shape), destination.dtype)
                self.read(name, rows, [[(start, stop)], *whole(row_shape)])
                part = destination[rows_done : rows_done + wanted.total]
                copyable(part).copy_(take_box(copyable(rows), [wanted, *selection[1:]]))
                rows_done += wanted.total

    def _read_box(self, name: str, destination: Tensor, box: Box, shape: Shape, offset: int) -> None:
        """Fills `destination` with a box of the array of `shape` that starts at `offset` in a tensor's bytes."""
        if not shape:  # a scalar is read as a vector of one element
            destination, box, shape = destination[None], [[(0, 1)]], (1,)
        row_bytes = prod(shape[1:]) * destination.element_size()
        is_direct = is_raw(destination) and destination.shape[1:] == shape[1:]  # whole rows, straight into place
        rows_done = 0
        for start, stop in box[0]:
            rows_per_step = stop - start if is_direct else max(1, SLAB_BYTES // row_bytes)
            for first_row in range(start, stop, rows_per_step):
                row_count = min(rows_per_step, stop - first_row)
                part = destination[rows_done : rows_done + row_count]
                part_offset = offset + first_row * row_bytes
                rows_done += row_count
                if is_direct:
                    self._read_bytes(name, part, part_offset)
                elif len(shape) > 1 and row_bytes > _LONG_ROW_BYTES:
                    for index, row in enumerate(part):
                        self._read_box(name, row, box[1:], shape[1:], part_offset + index * row_bytes)
                else:
                    rows = _scratch((len(part), *shape[1:]), part.dtype)
                    self._read_bytes(name, rows, part_offset)
                    part.copy_(take_box(rows, [[(0, len(rows))], *box[1:]]))

    def verify(self) -> Iterator[int]:
        """Reads and verifies every byte, and yields the number of bytes in each step."""
        buffer = memoryview(bytearray(SLAB_BYTES))
        for name, entry in self.header.entries.items():
            for offset in range(0, entry.nbytes, SLAB_BYTES):
                part = buffer[: entry.nbytes - offset]
                self._read_range(name, part, offset)
                yield len(part)
