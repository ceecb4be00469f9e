"""Reads parts of a model's weights, from its files or from memory."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from anyshard.layout import Ranges, Shape, positions, total
from anyshard.quant import BLOCK, PANEL, Format, QuantizedLinear, encode, to_panels

# Weights pass through memory this many at a time.
_SLAB = 1 << 22


class Weights:
    """Tensors by name. This one holds them in memory."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in tensors.items()}

    def box(self, name: str, index: tuple[slice, ...]) -> Tensor:
        return self._tensors[name][index]

    def read(self, name: str, dtype: torch.dtype, wanted: Mapping[int, Ranges] | None = None) -> Tensor:
        """A copy of the wanted indices along some dims, and of all along the others."""
        shape = self.shapes[name]
        ranges = [(wanted or {}).get(dim, [(0, size)] if size else []) for dim, size in enumerate(shape)]
        result = torch.empty([total(each) for each in ranges], dtype=dtype)
        rows = max(1, _SLAB // max(1, torch.Size(shape[1:]).numel()))
        stretches = [[span for slab in _slabs(ranges[0], rows) for span in slab], *ranges[1:]] if shape else []
        for spans in product(*stretches):
            place = tuple(slice(*positions([span], whole)[0]) for span, whole in zip(spans, ranges))
            result[place] = self.box(name, tuple(slice(*span) for span in spans))
        return result

    def quantized(self, layer: str, form: Format, rows: Ranges, columns: Ranges, transposed: bool) -> QuantizedLinear:
        """Part of a layer, on the whole layer's grid: the same weights on any number of ranks."""
        piece, blocks, groups = form.piece(total(rows), *(columns[0] if columns else (0, 0)))
        step = max(1, _SLAB // (PANEL * max(1, form.k))) * PANEL
        pack = self._stored if f"{layer}.codes" in self.shapes else self._encoded
        slabs = (pack(layer, form, slab, blocks, groups, transposed) for slab in _slabs(rows, step) if columns)
        try:
            return QuantizedLinear._from_slabs(piece, slabs)
        except ValueError as error:
            raise ValueError(f"{layer}: {error}") from None

    def _encoded(
        self, layer: str, form: Format, rows: Ranges, blocks: range, groups: range, transposed: bool
    ) -> tuple[Tensor, Tensor]:
        width = form.group_blocks * BLOCK
        start, stop = groups.start * width, min(groups.stop * width, form.k)
        wanted = {int(transposed): rows, int(not transposed): [(start, stop)]}
        weight = self.read(f"{layer}.weight", torch.float32, wanted)
        codes, scales = encode(weight.T if transposed else weight, replace(form, n=total(rows), k=stop - start))
        return codes.narrow(1, blocks.start - start // BLOCK, len(blocks)), scales

    def _stored(
        self, layer: str, form: Format, rows: Ranges, blocks: range, groups: range, transposed: bool
    ) -> tuple[Tensor, Tensor]:
        codes = self.read(f"{layer}.codes", torch.int32, {0: rows, 1: [(blocks.start, blocks.stop)]})
        scales = self.read(f"{layer}.scales", torch.float16, {0: rows, 1: [(groups.start, groups.stop)]})
        return to_panels(codes), to_panels(scales).view(torch.int16)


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
    def __init__(self, paths: Sequence[Path], prefix: str) -> None:
        """Some checkpoints are of the base model alone, and leave out its `prefix`."""
        super().__init__({})
        self._homes: dict[str, tuple[Path, str]] = {}
        for path in paths:
            with _opened(path) as file:
                keys = list(file.keys())
                self._homes |= {key: (path, key) for key in keys}
                self.shapes |= {key: tuple(file.get_slice(key).get_shape()) for key in keys}
        if not any(key.startswith(f"{prefix}.") for key in self._homes):
            self._homes = {f"{prefix}.{key}": home for key, home in self._homes.items()}
            self.shapes = {f"{prefix}.{key}": shape for key, shape in self.shapes.items()}

    def alias(self, name: str, stored: str) -> None:
        self._homes[name], self.shapes[name] = self._homes[stored], self.shapes[stored]

    def are_equal(self, a: str, b: str) -> bool:
        rows = (slice(*slab[0]) for slab in _slabs([(0, self.shapes[a][0])], 1024))
        return all(self.box(a, (each,)).equal(self.box(b, (each,))) for each in rows)

    def box(self, name: str, index: tuple[slice, ...]) -> Tensor:
        path, key = self._homes[name]
        # Opened anew, because the pages of a mapped file count as this process's memory until it closes.
        with _opened(path) as file:
            return file.get_slice(key)[index] if index else file.get_tensor(key)


def _opened(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file: {error}") from None
