"""Reads parts of a model's weights from any source, in the dtype or the quantized format that the model needs."""

import operator
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anyshard._buffers import allocate, fingerprint, release_freed_memory
from anyshard._progress import Checklist, Progress, no_progress
from anyshard.convert.formats.sources import WeightInfo, WeightSource
from anyshard.convert.threads import one_thread_each
from anyshard.layout import Box, Ranges, total, whole
from anyshard.models.matrices import Matrix
from anyshard.models.skeleton import assign
from anyshard.quant import BLOCK, PANEL, PackedWeight, QuantFormat, encode

_SLAB_WEIGHTS = 1 << 21
_MOST_SLABS_AT_ONCE = 8
_BYTES_BETWEEN_RELEASES = 128 << 20


class Recipe(NamedTuple):
    """How a whole matrix is quantized. Any part of it follows from this and from the stored weight."""

    format: QuantFormat  # unsized
    column_scales: Tensor | None = None  # as a `PackedWeight` of the whole matrix has them
    column_order: Tensor | None = None  # the same


class WeightReader:
    adapter_digest: int | None = None  # of an adapter's weights, if one is merged into these

    def __init__(self, source: WeightSource, names: Mapping[str, str] | None = None) -> None:
        """`names` gives the source's name for each of the model's. By default they are the same."""
        self._source = source
        self.names = {name: name for name in source.weights} if names is None else dict(names)
        self._unread, self._bytes_read = Checklist(no_progress, "", {}), 0

    def info(self, name: str) -> WeightInfo:
        return self._source.weights[self.names[name]]

    def report_progress(self, skeleton: nn.Module, progress: Progress, stage: str) -> None:
        """From now on, calls `progress` whenever one more of the skeleton's parameters has been read."""
        sizes = {self.names[name]: each.numel() for name, each in skeleton.named_parameters() if each.is_meta}
        self._unread = Checklist(progress, stage, sizes)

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
            self._read_into(name, [slab, *whole(info.shape[1:])], buffer[: total(slab)])
            return buffer[: total(slab)]

        return fingerprint(map(read, slabs([(0, info.shape[0])], slab_rows)))

    def matrix_floats(self, matrix: Matrix, expert: int | None, rows: Ranges, columns: range) -> Tensor:
        """Some output channels and input columns of a float matrix, in that order and in the stored dtype."""
        box = [rows, [(columns.start, columns.stop)]]
        if matrix.is_transposed:
            box.reverse()
        name = matrix.parameter
        floats = self._read(name, box) if expert is None else self._read(name, [[(expert, expert + 1)], *box])[0]
        return floats.T if matrix.is_transposed else floats

    def stored_recipe(self, matrix: Matrix, quant_format: QuantFormat) -> Recipe:
        """That of a matrix which a quantized source holds in this format."""
        name = self.names[matrix.parameter]
        column_scales = self._source.read_column_scales(name) if quant_format.rotated else None
        return Recipe(
            quant_format, column_scales, self._source.read_column_order(name) if quant_format.permuted else None
        )

    def packed(
        self, matrix: Matrix, recipe: Recipe, part: tuple[Ranges, range] | None = None, expert: int | None = None
    ) -> PackedWeight:
        """A matrix, or some output channels and input columns of it. Of a stack, that part of each expert or of one.

        Blocks and groups are those of the whole weight, so the values are the same on any number of ranks.
        """
        rows, columns = part or ([(0, matrix.outputs)], range(matrix.inputs))
        whole_format = recipe.format.sized(matrix.outputs, matrix.inputs)
        result = PackedWeight.empty(
            whole_format.part(total(rows), columns), matrix.stack_shape if expert is None else ()
        )
        chosen = slice(None) if expert is None else expert
        if recipe.column_scales is not None and result.column_scales is not None:
            first_block = (columns.start - result.format.lead) // BLOCK
            result.column_scales.copy_(recipe.column_scales[chosen].narrow(-2, first_block, result.format.blocks))
        if recipe.column_order is not None and result.column_order is not None:
            result.column_order.copy_(recipe.column_order[chosen])
        try:
            if columns:
                self._fill(matrix, expert, recipe, rows, columns, result)
        except ValueError as error:
            raise type(error)(f"{matrix.parameter.removesuffix('.weight')}: {error}") from None
        self._count(matrix.parameter)
        return result

    def _fill(
        self, matrix: Matrix, only: int | None, recipe: Recipe, rows: Ranges, columns: range, result: PackedWeight
    ) -> None:
        tasks: list[Callable[[], None]] = []
        for expert in matrix.expert_indices if only is None else [only]:
            out = result if expert is None or expert == only else result.expert(expert)
            tasks += self._slabs_of(matrix, expert, recipe, rows, columns, out)
        with ExitStack() as stack:
            is_converted = self._source.converts_codes and self.info(matrix.parameter).is_quantized
            run = stack.enter_context(one_thread_each(_MOST_SLABS_AT_ONCE)).map if is_converted else map
            list(run(operator.call, tasks))
            result.check_values()

    def _slabs_of(
        self, matrix: Matrix, expert: int | None, recipe: Recipe, rows: Ranges, columns: range, out: PackedWeight
    ) -> Iterator[Callable[[], None]]:
        """For each slab of `out`, a function that fills it."""
        whole_format = recipe.format.sized(matrix.outputs, matrix.inputs)
        covered = whole_format.whole_groups(columns)
        column_scales = recipe.column_scales
        if column_scales is not None:
            column_scales = column_scales if expert is None else column_scales[expert]
            column_scales = column_scales.narrow(0, covered.start // BLOCK, whole_format.sized(0, len(covered)).blocks)
        first_block = (columns.start - out.format.lead - covered.start) // BLOCK
        # A code takes at most half a float's bytes.
        slab_weights = _SLAB_WEIGHTS * (2 if self.info(matrix.parameter).is_quantized else 1)
        slab_panels = max(1, slab_weights // (PANEL * max(1, whole_format.k)))

        def fill(index: int, slab: Ranges) -> None:
            panels = slice(index * slab_panels, (index + 1) * slab_panels)
            slab_format = whole_format.sized(total(slab), len(covered))
            own = PackedWeight(slab_format, out.codes[panels], out.scales[panels], column_scales)
            if slab_format.blocks == out.format.blocks:
                self._read_packed(matrix, expert, slab, covered, own)
            else:  # the groups at the edges have blocks that belong to other ranks
                wider = own._replace(codes=allocate(slab_format.codes_shape, torch.int32))
                self._read_packed(matrix, expert, slab, covered, wider)
                own.codes.copy_(wider.codes.narrow(1, first_block, out.format.blocks))

        return (partial(fill, index, slab) for index, slab in enumerate(slabs(rows, slab_panels * PANEL)))

    def _read_packed(self, matrix: Matrix, expert: int | None, rows: Ranges, columns: range, out: PackedWeight) -> None:
        name = matrix.parameter
        if not self.info(name).is_quantized:
            encode(self.matrix_floats(matrix, expert, rows, columns), out)
        elif expert is None:
            self._source.read_codes(self.names[name], rows, columns, out)
        else:
            self._source.read_expert_codes(self.names[name], expert, rows, columns, out)

    def _read(self, name: str, box: Box) -> Tensor:
        result = allocate(tuple(map(total, box)), self.info(name).dtype)
        self._read_into(name, box, result)
        self._bytes_read += result.nbytes
        if self._bytes_read > _BYTES_BETWEEN_RELEASES:  # or the freed slabs may add up to a model's size
            self._bytes_read = 0
            release_freed_memory()
        return result

    def _read_into(self, name: str, box: Box, out: Tensor) -> None:
        self._source.read_floats(self.names[name], box, out)

    def _read_converted(self, name: str, box: Box, dtype: torch.dtype) -> Tensor:
        """Converts a slab at a time, so that a large weight is never in memory twice."""
        result = allocate(tuple(map(total, box)), dtype)
        for part, slab in _box_slabs(result, box):
            part.copy_(self._read(name, slab))
        return result

    def _count(self, name: str) -> None:
        self._unread.tick(self.names[name])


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


def read_remaining(model: nn.Module, weights: WeightReader, device: torch.device | str = "cpu") -> None:
    """Reads each parameter that is still on the meta device, and each buffer that is stored. Ties stay."""
    loaded: dict[Tensor, nn.Parameter] = {}
    for name, parameter in list(model.named_parameters(remove_duplicate=False)):
        if parameter.is_meta:
            if parameter not in loaded:
                values = weights.floats(name, parameter.dtype).to(device)
                loaded[parameter] = nn.Parameter(values, parameter.requires_grad)
            assign(model, name, loaded[parameter])
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        values = weights.floats(name, buffer.dtype) if name in weights.names else buffer
        assign(model, name, values.to(device))
