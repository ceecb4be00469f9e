"""Reads parts of a model's weights from any source, in the dtype or the quantized format that the model needs."""

from collections.abc import Callable, Iterator, Mapping
from math import prod

import torch
from torch import Tensor, nn

from anyshard._buffers import allocate, fingerprint
from anyshard.layout import Box, Ranges, total, whole
from anyshard.models.io.sources import WeightInfo, WeightSource
from anyshard.models.matrices import Matrix
from anyshard.quant import BLOCK, PANEL, PackedWeight, QuantFormat, QuantizedStack, check_scales, encode

# Takes the work done so far, and all of it.
Progress = Callable[[int, int], None]

_SLAB_WEIGHTS = 1 << 21


class WeightReader:
    def __init__(self, source: WeightSource, names: Mapping[str, str] | None = None) -> None:
        """`names` gives the source's name for each of the model's. By default they are the same."""
        self._source = source
        self.names = {name: name for name in source.weights} if names is None else dict(names)
        self._progress: Progress | None = None
        self._unread: dict[str, int] = {}
        self._done = self._all = 0

    def info(self, name: str) -> WeightInfo:
        return self._source.weights[self.names[name]]

    def report_progress(self, skeleton: nn.Module, progress: Progress | None) -> None:
        """From now on, calls `progress` whenever one more of the skeleton's parameters has been read."""
        self._progress = progress
        self._unread = {self.names[name]: each.numel() for name, each in skeleton.named_parameters() if each.is_meta}
        self._done, self._all = 0, sum(self._unread.values())

    def floats(self, name: str, dtype: torch.dtype | None = None, wanted: Mapping[int, Ranges] | None = None) -> Tensor:
        """A copy of the `wanted` indices along some dims, and of all along the others."""
        info = self.info(name)
        if info.is_quantized:
            raise ValueError(f"{name} is stored quantized, and the model needs it in floats")
        box = whole(info.shape)
        for dim, ranges in (wanted or {}).items():
            box[dim] = ranges
        result = self._read(name, box) if dtype in (None, info.dtype) else self._read_converted(name, box, dtype)
        self._count(name)
        return result

    def digest(self, name: str) -> int:
        """A hash of a float tensor as it is stored."""
        info = self.info(name)
        if not info.shape:
            return fingerprint([self._read(name, [])])
        slab_rows = max(1, _SLAB_WEIGHTS // max(1, prod(info.shape[1:])))
        buffer = torch.empty(min(slab_rows, info.shape[0]), *info.shape[1:], dtype=info.dtype)

        def read(slab: Ranges) -> Tensor:
            self._source.read_floats(self.names[name], [slab, *whole(info.shape[1:])], buffer[: total(slab)])
            return buffer[: total(slab)]

        return fingerprint(map(read, slabs([(0, info.shape[0])], slab_rows)))

    def packed(self, matrix: Matrix, quant_format: QuantFormat, rows: Ranges, columns: range) -> PackedWeight:
        """Some output channels and input columns of a linear layer, in an unsized format.

        Groups are those of the whole weight, so the values are the same on any number of ranks.
        """
        whole_format = quant_format.sized(matrix.outputs, matrix.inputs)
        result = PackedWeight.empty(whole_format.part(total(rows), columns))
        self._fill(matrix, None, whole_format, rows, columns, result)
        self._count(matrix.parameter)
        return result

    def stack(self, matrix: Matrix, quant_format: QuantFormat, rows: Ranges, columns: range) -> QuantizedStack:
        """The same part of each expert of a stack."""
        whole_format = quant_format.sized(matrix.outputs, matrix.inputs)
        result = QuantizedStack(matrix.experts or 0, whole_format.part(total(rows), columns))
        for expert, weight in enumerate(result.weights()):
            self._fill(matrix, expert, whole_format, rows, columns, weight)
        self._count(matrix.parameter)
        return result

    def _fill(
        self,
        matrix: Matrix,
        expert: int | None,
        whole_format: QuantFormat,
        rows: Ranges,
        columns: range,
        out: PackedWeight,
    ) -> None:
        covered = whole_format.whole_groups(columns)
        first_block = (columns.start - out.format.lead - covered.start) // BLOCK
        slab_panels = max(1, _SLAB_WEIGHTS // (PANEL * max(1, whole_format.k)))
        try:
            for index, slab in enumerate(slabs(rows, slab_panels * PANEL) if columns else ()):
                panels = slice(index * slab_panels, (index + 1) * slab_panels)
                codes, scales = out.codes[panels], out.scales[panels]
                slab_format = whole_format.sized(total(slab), len(covered))
                if slab_format.blocks == out.format.blocks:
                    self._read_packed(matrix, expert, slab, covered, PackedWeight(slab_format, codes, scales))
                else:  # the groups at the edges have blocks that belong to other ranks
                    wider = PackedWeight(slab_format, allocate(slab_format.codes_shape, torch.int32), scales)
                    self._read_packed(matrix, expert, slab, covered, wider)
                    codes.copy_(wider.codes.narrow(1, first_block, out.format.blocks))
            check_scales(out.scales)
        except ValueError as error:
            raise type(error)(f"{matrix.parameter.removesuffix('.weight')}: {error}") from None

    def _read_packed(self, matrix: Matrix, expert: int | None, rows: Ranges, columns: range, out: PackedWeight) -> None:
        name = matrix.parameter
        if not self.info(name).is_quantized:
            box = (
                [[(columns.start, columns.stop)], rows]
                if matrix.is_transposed
                else [rows, [(columns.start, columns.stop)]]
            )
            floats = self._read(name, box) if expert is None else self._read(name, [[(expert, expert + 1)], *box])[0]
            encode(floats.T if matrix.is_transposed else floats, out)
        elif expert is None:
            self._source.read_codes(self.names[name], rows, columns, out)
        else:
            self._source.read_expert_codes(self.names[name], expert, rows, columns, out)

    def _read(self, name: str, box: Box) -> Tensor:
        result = allocate(tuple(map(total, box)), self.info(name).dtype)
        self._source.read_floats(self.names[name], box, result)
        return result

    def _read_converted(self, name: str, box: Box, dtype: torch.dtype) -> Tensor:
        """Converts a slab at a time, so that a large weight is never in memory twice."""
        result = allocate(tuple(map(total, box)), dtype)
        for part, slab in _box_slabs(result, box):
            part.copy_(self._read(name, slab))
        return result

    def _count(self, name: str) -> None:
        size = self._unread.pop(self.names[name], 0)
        if size and self._progress:
            self._done += size
            self._progress(self._done, self._all)


def _box_slabs(tensor: Tensor, box: Box, dim: int = 0) -> Iterator[tuple[Tensor, Box]]:
    """Views of at most a slab that cover a tensor, each with its part of the box that the tensor holds."""
    if tensor.numel() <= _SLAB_WEIGHTS:
        yield tensor, box
        return
    count = max(1, _SLAB_WEIGHTS // prod(tensor.shape[dim + 1 :]))
    for part, slab in zip(tensor.split(count, dim), slabs(box[dim], count)):
        yield from _box_slabs(part, [*box[:dim], slab, *box[dim + 1 :]], dim + 1)


def slabs(ranges: Ranges, count: int) -> Iterator[Ranges]:
    """The same indices, `count` at a time."""
    slab: Ranges = []
    for start, stop in ranges:
        while start < stop:
            end = min(stop, start + count - total(slab))
            slab.append((start, end))
            start = end
            if total(slab) == count:
                yield slab
                slab = []
    if slab:
        yield slab
