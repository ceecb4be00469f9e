"""Writes one file's bytes, in one pass."""

import io
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
import xxhash
from torch import Tensor

from anyshard._buffers import bytes_of
from anyshard.checkpoint.checksums import Checksums
from anyshard.checkpoint.header import encode_header
from anyshard.checkpoint.streams import Sink

_STRIDE = 1 << 19  # still in cache when it is read the second time


class Writer:
    def __init__(self, structure: Any, tensors: Mapping[str, Tensor]) -> None:
        """Of the tensors, only shapes and dtypes are read here."""
        # The widest first, so that every tensor starts at a multiple of its element's size.
        self.names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)
        described = ((name, tensors[name].dtype, tuple(tensors[name].shape)) for name in self.names)
        self._header = encode_header(described, structure)

    def write(self, stream: Any, values: Iterable[Tensor]) -> str:
        """Takes the tensors' values in the order of `names`, and returns the file's digest."""
        sink, checksums = Sink(stream), Checksums()
        sink.write(memoryview(self._header))
        # A write to a file keeps one core busy. A socket's reader may well need the other.
        has_spare_core = isinstance(stream, io.FileIO) and torch.get_num_threads() > 1
        with ThreadPoolExecutor(1) as helper:
            for tensor in values:
                for data in bytes_of(tensor):
                    if has_spare_core and len(data) > 4 * _STRIDE:
                        hashing = helper.submit(checksums.update, data)
                        sink.write(data)
                        hashing.result()
                    else:
                        for start in range(0, len(data), _STRIDE):
                            sink.write(part := data[start : start + _STRIDE])
                            checksums.update(part)
                checksums.end_tensor()
        sink.write(memoryview(checksums.digests))
        sink.flush()
        return xxhash.xxh3_64_hexdigest(checksums.digests)
