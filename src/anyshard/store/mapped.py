"""Maps a converted model's weights into memory, so that all ranks and processes share one copy."""

import mmap
import os
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import xxhash

from anyshard import _native
from anyshard.decoder import DecoderPart
from anyshard.layout import Ranges
from anyshard.spec.components import Embedding, Floats, Linear
from anyshard.spec.quant_format import PANEL, count_panels, native_format
from anyshard.store.file_header import CHECKSUM_BYTES, CHUNK_BYTES, CheckpointError, read_header
from anyshard.store.integrity import Stamp

_FLOAT_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}


class _DType(NamedTuple):
    """NumPy has no bfloat16."""

    name: str
    itemsize: int

    @staticmethod
    def named(name: str) -> "_DType":
        return _DType(name, _FLOAT_BYTES.get(name) or np.dtype(name).itemsize)


class WeightFile:
    """An open checkpoint file. A copy that is pickled works in a process that has inherited its descriptor."""

    def __init__(self, name: str, descriptor: int) -> None:
        """It takes over the descriptor."""
        self.name, self.descriptor, self.stamp = name, descriptor, Stamp.of(descriptor)
        weakref.finalize(self, os.close, descriptor)
        with open(descriptor, "rb", buffering=0, closefd=False) as file:
            if not self.stamp.size:
                raise CheckpointError(f"{name} is empty")
            file.seek(0)
            self.header = header = read_header(file.read, name, _DType.named)
        if self.stamp.size != header.file_bytes or not header.is_verified:
            raise CheckpointError(
                f"{name} is damaged or cut short: it has {self.stamp.size:,} of {header.file_bytes:,} bytes"
            )
        self._checksums = os.pread(descriptor, header.checksum_bytes, header.data_start + header.data_bytes)
        self.digest = xxhash.xxh3_64_hexdigest(self._checksums)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_memory"}

    @cached_property
    def _memory(self) -> memoryview:
        memory = mmap.mmap(self.descriptor, self.stamp.size, prot=mmap.PROT_READ)
        with suppress(AttributeError, OSError):  # decoding reads all weights for each token, which thrashes the TLB
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memoryview(memory)

    def bytes_of(self, tensor: str) -> memoryview:
        entry = self.header.entries[tensor]
        return self._memory[self.header.data_start + entry.start :][: entry.nbytes]

    def verify(self) -> None:
        for name, entry in self.header.entries.items():
            data, expected = self.bytes_of(name), memoryview(self._checksums)[CHECKSUM_BYTES * entry.first_chunk :]
            for chunk in range(entry.chunks):
                found = xxhash.xxh3_64_digest(data[chunk * CHUNK_BYTES :][:CHUNK_BYTES])
                if found != expected[chunk * CHECKSUM_BYTES :][:CHECKSUM_BYTES]:
                    raise CheckpointError(f"{self.name} is damaged: the tensor {name} does not match its checksum")

    def require_unchanged(self) -> None:
        self.stamp.require(self.descriptor, self.name)


class MappedWeights(DecoderPart):
    """A rank's channels are whole panels, and so one range of each tensor. Any others are copied."""

    def __init__(self, files: list[WeightFile], rank: int, shares: list[float], copies_all: bool) -> None:
        """With `copies_all` the weights lie in the memory of this thread's NUMA node, and are not shared."""
        super().__init__(rank, shares)
        self._copies_all = copies_all
        self._files: Mapping[str, WeightFile] = {name: file for file in files for name in file.header.entries}

    def _dtype_of(self, name: str) -> str:
        return self._files[name].header.entries[name].dtype.name

    def _array(self, name: str, dtype: str) -> np.ndarray:
        return np.frombuffer(self._files[name].bytes_of(name), dtype)

    def floats(self, weight: Floats | None) -> np.ndarray | None:
        if weight is None:
            return None
        if (dtype := self._dtype_of(weight.name)) == "bfloat16":
            return (self._array(weight.name, "uint16").astype("uint32") << 16).view("float32").reshape(weight.shape)
        return self._array(weight.name, dtype).astype("float32", copy=False).reshape(weight.shape)

    def channels(self, linear: Linear, ranges: Ranges) -> list[_native.Linear]:
        return [self._linear(linear, *each, self._copies_all) for each in ranges or [(0, 0)]]

    def _linear(self, linear: Linear, start: int, stop: int, copies: bool) -> _native.Linear:
        name, stored, stacked = linear.name, linear.format, linear.experts or 1
        first_panel, panels = start // PANEL, count_panels(stored.n)
        codes = self._array(f"{name}.codes", "int32").reshape(stacked, panels, -1, PANEL)
        scales = self._array(f"{name}.scales", "int16").reshape(stacked, panels, -1, PANEL)
        if copies or start % PANEL:
            codes, scales = (_copy_channels(each, start, stop) for each in (codes, scales))
            first_panel, panels = 0, codes.shape[1]
        bias = self.floats(linear.bias)
        return _native.Linear(
            format=native_format(stored.sized(stop - start, stored.k)),
            codes=codes,
            scales=scales,
            column_scales=self._array(f"{name}.column_scales", "int16") if stored.rotated else None,
            column_order=self._array(f"{name}.column_order", "int32") if stored.permuted else None,
            bias=[] if bias is None else list(bias.reshape(stacked, -1)[:, start:stop]),
            stacked=stacked,
            first_panel=first_panel,
            stored_panels=panels,
        )

    def embedding(self, embedding: Embedding) -> _native.Embedding:
        """Every rank maps the whole table, which saves a collective. Only the rows that are read take memory."""
        weight, dtype = embedding.weight, "float32"
        table: Any
        if embedding.packed:
            table = self._linear(embedding.packed, 0, weight.shape[0], copies=False)
        elif _FLOAT_BYTES[self._dtype_of(weight.name)] == 2:
            table, dtype = self._array(weight.name, "int16"), self._dtype_of(weight.name)
        else:
            table = self.floats(weight)
        return _native.Embedding(table=table, rows=[weight.shape[0]], scale=embedding.scale, dtype=dtype)


def _copy_channels(packed: np.ndarray, start: int, stop: int) -> np.ndarray:
    """Takes (experts, panels, words, channels of a panel), and moves channel `start` to the first place."""
    channels = np.minimum(start + np.arange(count_panels(stop - start) * PANEL), stop - 1).reshape(-1, PANEL)
    if start % PANEL == 0:
        return packed[:, start // PANEL :][:, : len(channels)].copy()
    return np.ascontiguousarray(packed[:, channels // PANEL, :, channels % PANEL].transpose(2, 0, 3, 1))
