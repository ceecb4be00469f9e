"""Codes with their scales, between another tool's file and the packed form."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from anyshard.quant import BLOCK, HALF_BLOCK, LONG_BITS, PackedWeight, QuantFormat, dequantize, pack

# It holds any quantized values to well within their own error.
LONG_FORMAT = QuantFormat(0, 0, LONG_BITS, BLOCK, zero_point=False)


class Codes(NamedTuple):
    """Some rows of the weight `scale * (code - zero point)`, or of the one that the format's scheme describes."""

    format: QuantFormat  # unsized
    codes: Tensor  # (rows, columns)
    scales: Tensor  # float32 (rows, groups)
    zero_points: Tensor | None = None  # the same, if the format has any
    factors: Tensor | None = None  # bytes, as `pack` takes them

    def take(self, rows: Tensor) -> "Codes":
        tensors: list[Any] = [each if each is None else each.index_select(0, rows) for each in self[1:]]
        return Codes(self.format, *tensors)

    def packed(self, columns: range) -> PackedWeight:
        """Some whole groups of columns. With factors, all of them."""
        groups = slice(columns.start // self._group_width, -(-columns.stop // self._group_width))
        codes, scales = self.codes[:, columns.start : columns.stop], self.scales[:, groups]
        zero_points = None if self.zero_points is None else self.zero_points[:, groups]
        bits, group_size, scheme = self.format.bits, self.format.group_size, self.format.scheme
        return pack(codes, scales, zero_points, bits=bits, group_size=group_size, scheme=scheme, factors=self.factors)

    def values(self) -> Tensor:
        columns, width = self.codes.shape[1], self._group_width
        if self.format.scheme:
            return dequantize(self.packed(range(columns)))
        return (self.codes - per_column(self._zeros(), width, columns)) * per_column(self.scales, width, columns)

    def widened(self, wider: QuantFormat) -> "Codes":
        """The same weight in a format that `common_format` chose."""
        if wider == self.format:
            return self
        if wider == LONG_FORMAT:
            return rounded(self.values(), LONG_BITS)
        if wider.zero_point:
            return Codes(wider, self.codes, self.scales, self._zeros())
        return Codes(wider, self.codes + int(wider.shared_zero - self.format.shared_zero), self.scales)

    @property
    def _group_width(self) -> int:
        return self.format.group_size or self.codes.shape[1]

    def _zeros(self) -> Tensor:
        return torch.full_like(self.scales, self.format.shared_zero) if self.zero_points is None else self.zero_points


def per_column(by_group: Tensor, group_width: int, columns: int) -> Tensor:
    return by_group.repeat_interleave(min(group_width, columns), dim=1)[:, :columns]


def join_rows(parts: Sequence[Codes]) -> Codes:
    first = parts[0]
    if len(parts) == 1:
        return first
    tensors: list[Any] = [
        each[0] if each[0] is None else torch.cat(each) for each in zip(*(part[1:] for part in parts))
    ]
    return Codes(first.format, *tensors)


def common_format(formats: set[QuantFormat]) -> QuantFormat:
    """One that holds codes of each of these."""
    first, *others = formats
    if not others:
        return first
    if any(each.group_size != first.group_size or each.bits in (1, LONG_BITS) or each.scheme for each in formats):
        return LONG_FORMAT
    bits, zero_point = max(each.bits for each in formats), any(each.zero_point for each in formats)
    if first.group_size == HALF_BLOCK and zero_point:
        return LONG_FORMAT
    return QuantFormat(0, 0, bits, first.group_size, zero_point)


def rounded(values: Tensor, bits: int) -> Codes:
    """The nearest codes on a grid that just covers each block, for values that no format holds exactly."""
    quant_format, columns = QuantFormat(0, 0, bits, BLOCK, zero_point=False), values.shape[1]
    blocks = functional.pad(values, (0, -columns % BLOCK)).unflatten(1, (-1, BLOCK))
    needed = blocks.abs().amax(-1) / (quant_format.shared_zero - 1)
    # A scale is rounded up to float16, so that no value is clipped.
    nearest = needed.half()
    scales = nearest.where(nearest >= needed, nearest.nextafter(torch.full_like(nearest, torch.inf))).float()
    codes = (blocks / scales.where(scales > 0, 1)[..., None]).round_().nan_to_num_(0).add_(quant_format.shared_zero)
    return Codes(quant_format, codes.flatten(1)[:, :columns].to(torch.int16 if bits > 8 else torch.uint8), scales)
