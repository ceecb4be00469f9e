"""Writes one file's bytes, in one pass."""

import io
import threading
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash
from torch import Tensor

from anyshard._buffers import bytes_of
from anyshard.checkpoint.streams import Sink
from anyshard.store.file_header import Json, encode_header
from anyshard.store.integrity import Checksums

_STEP_BYTES = 1 << 19  # written at a time, and hashed while still in cache


class Writer:
    """Writes a file. The constructor reads only shapes and dtypes, so the values may be made as they are needed."""

    def __init__(self, structure: Json, tensors: Mapping[str, Tensor]) -> None:
        # The widest first, so that every tensor starts at a multiple of its element's size.
        self.names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
        described = ((name, tensors[name].dtype, tuple(tensors[name].shape)) for name in self.names)
        self._header = encode_header(described, structure)

    def write(self, stream: Any, values: Iterable[Tensor]) -> str:
        """Takes the tensors' values in the order of `names`, and returns the file's digest."""
        sink = Sink(stream)
        checksums = Checksums()
        sink.write(memoryview(self._header))
        # A write to a file keeps one core busy. A socket's reader may well need the other, as training does
        # beside a save in the background.
        is_in_foreground = threading.current_thread() is threading.main_thread()
        has_spare_core = isinstance(stream, io.FileIO) and is_in_foreground and torch.get_num_threads() > 1
        with ThreadPoolExecutor(1) as helper:
            for tensor in values:
                for data in bytes_of(tensor):
                    if has_spare_core and len(data) > 4 * _STEP_BYTES:
                        hashing = helper.submit(checksums.update, data)
                        sink.write(data)
                        hashing.result()
                    else:
                        for start in range(0, len(data), _STEP_BYTES):
                            part = data[start : start + _STEP_BYTES]
                            sink.write(part)
                            checksums.update(part)
                checksums.end_chunk()
        sink.write(memoryview(checksums.digests))
        sink.flush()
        return xxhash.xxh3_64_hexdigest(checksums.digests)
