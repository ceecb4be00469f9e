"""Reads parts of a model's weights, from its files or from memory."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from math import prod
from pathlib import Path

import torch
from torch import Tensor

from anyshard._buffers import allocate
from anyshard.checkpoint.readers import FileReader
from anyshard.layout import Box, Ranges, Shape, total, whole
from anyshard.quant import BLOCK, PANEL, QuantFormat, QuantizedLinear, check_scales, encode, to_panels, to_rows
from anyshard.tensor import take_box

# Weights that must be converted pass through memory this many at a time.
_SLAB = 1 << 21


class Weights:
    """Tensors by name. This one holds them in memory."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
        self.dtypes = {name: tensor.dtype for name, tensor in tensors.items()}

    def fill(self, name: str, destination: Tensor, box: Box) -> None:
        destination.copy_(take_box(self._tensors[name], box))

    def read(self, name: str, dtype: torch.dtype | None = None, wanted: Mapping[int, Ranges] | None = None) -> Tensor:
        """A copy of the wanted indices along some dims, and of all along the others."""
        box = [(wanted or {}).get(dim, everything) for dim, everything in enumerate(whole(self.shapes[name]))]
        result = allocate(tuple(map(total, box)), dtype or self.dtypes[name])
        if result.dtype is self.dtypes[name]:
            self.fill(name, result, box)
        elif result.numel() <= _SLAB:
            result.copy_(self.read(name, None, wanted))
        else:
            rows = max(1, _SLAB // prod(result.shape[1:]))
            for part, slab in zip(result.split(rows), _slabs(box[0], rows)):
                part.copy_(self.read(name, None, dict(enumerate(box)) | {0: slab}))
        return result

    def quantized(
        self, layer: str, quant_format: QuantFormat, rows: Ranges, columns: Ranges, transposed: bool
    ) -> QuantizedLinear:
        """Part of a layer, on the whole layer's grid: the same weights on any number of ranks."""
        piece, blocks, groups = quant_format.piece(total(rows), *(columns[0] if columns else (0, 0)))
        codes, scales = allocate(piece.codes_shape, torch.int32), allocate(piece.scales_shape, torch.float16)
        step, is_stored = max(1, _SLAB // (PANEL * max(1, quant_format.k))), f"{layer}.codes" in self.shapes
        try:
            for index, slab in enumerate(_slabs(rows, step * PANEL) if columns else ()):
                parts = codes[index * step : (index + 1) * step], scales[index * step : (index + 1) * step]
                if is_stored:
                    self._copy_channels(f"{layer}.codes", parts[0], slab, blocks)
                    self._copy_channels(f"{layer}.scales", parts[1], slab, groups)
                    continue
                width = quant_format.group_blocks * BLOCK
                start, stop = groups.start * width, min(groups.stop * width, quant_format.k)
                weight = self.read(f"{layer}.weight", None, {transposed: slab, not transposed: [(start, stop)]})
                packed = encode(
                    weight.T if transposed else weight, replace(quant_format, n=total(slab), k=stop - start)
                )
                parts[0].copy_(packed[0].narrow(1, blocks.start - start // BLOCK, len(blocks)))
                parts[1].copy_(packed[1].view(torch.float16))
            check_scales(scales)
        except ValueError as error:
            raise type(error)(f"{layer}: {error}") from None
        return QuantizedLinear._from_packed(piece, codes, scales.view(torch.int16))

    def _copy_channels(self, name: str, destination: Tensor, rows: Ranges, columns: range) -> None:
        def panels(start: int, stop: int) -> Box:
            return [
                [(start // PANEL, -(-stop // PANEL))],
                [(columns.start, columns.stop)],
                *whole(self.shapes[name][2:]),
            ]

        if len(rows) == 1 and rows[0][0] % PANEL == 0:
            self.fill(name, destination, panels(*rows[0]))
            return
        parts = []
        for start, stop in rows:
            covering, skipped = self.read(name, None, dict(enumerate(panels(start, stop)))), start % PANEL
            parts.append(to_rows(covering, skipped + stop - start)[skipped:])
        destination.copy_(to_panels(torch.cat(parts)))


def _slabs(ranges: Ranges, count: int) -> Iterator[Ranges]:
    """The same indices, `count` at a time."""
    slab: Ranges = []
    for start, stop in ranges:
        while start < stop:
            slab.append((start, start := min(stop, start + count - total(slab))))
            if total(slab) == count:
                yield slab
                slab = []
    if slab:
        yield slab


class WeightFiles(Weights):
    def __init__(self, paths: Sequence[Path], prefix: str, files: ExitStack) -> None:
        """Some checkpoints are of the base model alone, and leave out its `prefix`."""
        super().__init__({})
        readers = [files.enter_context(FileReader(path)) for path in paths]
        keys = [(reader, key) for reader in readers for key in reader.header.entries]
        missing = "" if any(key.startswith(f"{prefix}.") for _, key in keys) else f"{prefix}."
        self._homes = {missing + key: (reader, key) for reader, key in keys}
        for name in self._homes:
            self.alias(name, name)

    def alias(self, name: str, stored: str) -> None:
        reader, key = self._homes[name] = self._homes[stored]
        self.dtypes[name], self.shapes[name] = reader.header.entries[key][:2]

    def are_equal(self, a: str, b: str) -> bool:
        slabs = _slabs([(0, self.shapes[a][0])], 1024)
        return all(self.read(a, None, {0: rows}).equal(self.read(b, self.dtypes[a], {0: rows})) for rows in slabs)

    def fill(self, name: str, destination: Tensor, box: Box) -> None:
        reader, key = self._homes[name]
        reader.read(key, destination, box)
