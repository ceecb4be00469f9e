"""Finds the foreign rows that make up each of a model's matrices.

A checkpoint's weights may be renamed, merged, stacked and reordered on their way into the model. The same steps are
run on tensors whose elements are their own addresses, so that the result says where each output channel lies.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from anyshard.convert.formats.foreign.codes import Codes, common_format, join_rows
from anyshard.convert.formats.foreign.matrix import ForeignMatrix
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.layout import Ranges
from anyshard.models.matrices import Matrix

Stored = Mapping[str, LazyTensor | ForeignMatrix]
Arrange = Callable[[Mapping[str, LazyTensor]], dict[str, LazyTensor]]

# An address is `row * _ROW + column`, with the rows of all foreign matrices counted through. float64 holds it exactly.
_ROW = 1 << 22
_NO_ADDRESS = -_ROW


class Addresses:
    """Where the elements of a model's weights lie among the foreign matrices."""

    def __init__(self, stored: Stored, arrange: Arrange) -> None:
        foreign = {name: each for name, each in stored.items() if isinstance(each, ForeignMatrix)}
        self.matrices = list(foreign.values())
        starts = [0, *accumulate(each.rows for each in self.matrices)]
        self.starts = torch.tensor(starts)
        tensors = {name: _without_addresses(each) for name, each in stored.items() if isinstance(each, LazyTensor)}
        for (name, matrix), start in zip(foreign.items(), starts):
            tensors[name] = matrix.lazy_tensor(torch.float64, partial(_addresses, start))
        self._tensors = arrange(tensors)

    def joined(self, name: str, matrix: Matrix) -> "JoinedMatrix | None":
        """The weight of this name, if each of its channels is a whole foreign row, and each expert's have one order."""
        tensor = self._tensors[name]
        tensor = tensor.transpose(-2, -1) if matrix.is_transposed else tensor
        if tensor.shape != (*matrix.stack_shape, matrix.outputs, matrix.inputs) or not matrix.size:
            return None
        tensor = tensor.unsqueeze(0) if matrix.experts is None else tensor
        first, last = (_column(tensor, None, [(0, matrix.outputs)], column) for column in (0, matrix.inputs - 1))
        if (first < 0).any() or (first % _ROW).any() or (last - first != matrix.inputs - 1).any():
            return None
        parts = [[self.matrices[index] for index in self.owners(rows).unique().tolist()] for rows in first // _ROW]
        for own in parts:
            if any(each.shape[-1] != matrix.inputs or not _have_one_order(each, own[0]) for each in own):
                return None
        return JoinedMatrix(self, tensor, parts)

    def owners(self, rows: Tensor) -> Tensor:
        """The index of the foreign matrix that has each of these rows."""
        return torch.searchsorted(self.starts, rows, right=True) - 1


class JoinedMatrix:
    """A matrix or a stack of the model, whose channels are rows of foreign matrices."""

    def __init__(self, addresses: Addresses, stack: LazyTensor, parts: list[list[ForeignMatrix]]) -> None:
        """`parts` are those of each expert. A single matrix counts as a stack of one."""
        self._addresses, self._stack = addresses, stack
        self._orders = [own[0].column_order for own in parts]
        self.parts = list(dict.fromkeys(each for own in parts for each in own))
        self._codes_format = common_format({each.format for each in self.parts})
        self.format = replace(self._codes_format, permuted=any(each is not None for each in self._orders))

    def column_orders(self) -> Tensor:
        """That of each expert."""
        plain = torch.arange(self._stack.shape[-1], dtype=torch.int32)
        return torch.stack([plain if order is None else order for order in self._orders])

    def read(self, expert: int, channels: Ranges) -> Codes:
        return join_rows([self._read_neighbours(expert, each) for each in channels if each[0] < each[1]])

    def _read_neighbours(self, expert: int, channels: tuple[int, int]) -> Codes:
        rows = _column(self._stack, expert, [channels], 0)[0] // _ROW
        spans = list(self._spans(rows))
        codes = join_rows([matrix.read(span).widened(self._codes_format) for matrix, span, _ in spans])
        # Each channel's place among the rows that were read.
        read_rows = torch.cat([torch.arange(span.start, span.stop) + start for _, span, start in spans])
        return codes if read_rows.equal(rows) else codes.take(torch.searchsorted(read_rows, rows))

    def _spans(self, rows: Tensor) -> Iterator[tuple[ForeignMatrix, range, int]]:
        """Each matrix that has some of these rows, the range of its own that covers them, and its start."""
        owners = self._addresses.owners(rows)
        for owner in owners.unique().tolist():
            start = int(self._addresses.starts[owner])
            first, last = map(int, rows[owners == owner].aminmax())
            yield self._addresses.matrices[owner], range(first - start, last + 1 - start), start


def _addresses(first_row: int, rows: range, columns: Tensor) -> Tensor:
    return (torch.arange(rows.start, rows.stop)[:, None] + first_row) * _ROW + columns


def _without_addresses(tensor: LazyTensor) -> LazyTensor:
    def read(box: object, out: Tensor) -> None:
        out.fill_(_NO_ADDRESS)

    return LazyTensor(tensor.shape, torch.float64, read)


def _column(stack: LazyTensor, expert: int | None, channels: Ranges, column: int) -> Tensor:
    """The addresses in one column, as (experts, channels). None stands for all experts."""
    experts = (0, stack.shape[0]) if expert is None else (expert, expert + 1)
    return stack.copy_of([[experts], channels, [(column, column + 1)]])[..., 0].long()


def _have_one_order(a: ForeignMatrix, b: ForeignMatrix) -> bool:
    if a.column_order is None or b.column_order is None:
        return a.column_order is b.column_order
    return a.column_order.equal(b.column_order)
