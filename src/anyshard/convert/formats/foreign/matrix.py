"""A weight as another tool stores it."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import torch
from torch import Tensor

from anyshard.convert.formats.foreign.codes import LONG_FORMAT, Codes, per_column, rounded
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.layout import Box, Shape
from anyshard.quant import BLOCK, HALF_BLOCK, QuantFormat
from anyshard.tensor.rules import as_indices

_HALF_BLOCK_FORMAT = QuantFormat(0, 0, 6, HALF_BLOCK, zero_point=False)


@dataclass(frozen=True, eq=False)
class ForeignMatrix:
    """A matrix with a row for each output channel, or a stack of them, whose rows are then counted through."""

    kind: str  # its type, as its users know it
    shape: Shape
    nbytes: int  # in the file
    format: QuantFormat  # unsized: that of the codes that `read` gives
    read: Callable[[range], Codes]
    column_order: Tensor | None = None  # the input of each column that `read` gives, if they are not in order
    is_transposed: bool = False  # whether the model has a column for each output channel

    @property
    def rows(self) -> int:
        return prod(self.shape[:-1])

    def as_floats(self) -> LazyTensor:
        return self.lazy_tensor(torch.float32, self._values)

    def _values(self, rows: range, columns: Tensor) -> Tensor:
        stored_columns = columns if self.column_order is None else self.column_order.argsort()[columns]
        return self.read(rows).values()[:, stored_columns]

    def lazy_tensor(self, dtype: torch.dtype, values: Callable[[range, Tensor], Tensor]) -> LazyTensor:
        """A tensor in the model's shape, whose elements `values` gives for some rows and columns."""

        def read(box: Box, out: Tensor) -> None:
            columns = as_indices(box[-1], out.device)
            experts = as_indices(box[0], out.device).tolist() if len(self.shape) == 3 else [0]
            for expert, matrix in zip(experts, out if len(self.shape) == 3 else [out]):
                first = expert * self.shape[-2]
                matrix.copy_(torch.cat([values(range(first + a, first + b), columns) for a, b in box[-2]]))

        tensor = LazyTensor(self.shape, dtype, read)
        return tensor.transpose(-2, -1) if self.is_transposed else tensor


def integer_format(bits: int, group_size: int | None, zero_point: bool) -> QuantFormat:
    """The format for integer codes with whole zero points. It holds them exactly, unless it is the wide one."""
    if group_size is None or group_size % BLOCK == 0:
        return QuantFormat.unsized(bits, group_size, zero_point)
    return _HALF_BLOCK_FORMAT if group_size == HALF_BLOCK and bits < _HALF_BLOCK_FORMAT.bits else LONG_FORMAT


def integer_codes(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None,
    bits: int,
    group_size: int | None,
    column_order: Tensor | None = None,
) -> Codes:
    """Such codes in that format and order. Without zero points, the middle code stands for 0."""
    codes = codes if column_order is None else codes.index_select(1, column_order)
    quant_format, scales = integer_format(bits, group_size, zero_points is not None), scales.float()
    if group_size is None or group_size % BLOCK == 0:
        return Codes(quant_format, codes, scales, None if zero_points is None else zero_points.float())
    columns = codes.shape[1]
    zeros = 2 ** (bits - 1) if zero_points is None else per_column(zero_points.short(), group_size, columns)
    signed = codes.short() - zeros
    if quant_format == LONG_FORMAT:
        return rounded(signed * per_column(scales, group_size, columns), quant_format.bits)
    return Codes(quant_format, signed + int(quant_format.shared_zero), scales)


def column_order_of(groups: Tensor, group_size: int | None, name: str) -> Tensor | None:
    """Takes each column's group, and gives the order that makes a group's columns neighbours, unless they are so."""
    columns = torch.arange(len(groups))
    ascending, order = groups.long().sort(stable=True)
    if not ascending.equal(columns // (group_size or len(groups))):
        raise ValueError(f"{name} does not divide the columns into groups of {group_size or len(groups)}")
    return None if order.equal(columns) else order.int()
