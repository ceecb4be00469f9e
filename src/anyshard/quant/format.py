"""The sizes of a quantized weight. docs/quantization.md describes how it is stored."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import isfinite, prod
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard._buffers import allocate
from anyshard._native import Format

PANEL = 16  # output channels that are stored together
BLOCK = 32  # columns that are stored together
# Only codes from other tools' files come in groups of half a block, or are wider than a byte.
HALF_BLOCK = BLOCK // 2
WIDE_BITS = 10
_HALF_BLOCK_FORMS = ((2, True), (3, False), (6, False))  # the bits, and whether there are zero points


def _ceil_div(count: int, unit: int) -> int:
    return (count + unit - 1) // unit


def count_panels(channels: int) -> int:
    return _ceil_div(channels, PANEL)


def _check_settings(bits: int, group_size: int | None) -> None:
    if type(bits) is not int or not 1 <= bits <= 8:
        raise ValueError(f"bits must be a whole number from 1 to 8, not {bits!r}")
    if group_size is not None and (type(group_size) is not int or group_size <= 0 or group_size % BLOCK):
        raise ValueError(
            f"group_size must be a positive multiple of {BLOCK}, or None for one group per channel, not {group_size!r}"
        )
    if group_size is not None and group_size > sys.maxsize:
        raise ValueError(f"a group_size of {group_size} is too large: None gives one group per channel")


@dataclass(frozen=True)
class QuantFormat:
    """The shape and settings of a quantized weight. State dicts store these fields by name."""

    n: int  # output channels
    k: int  # input columns
    bits: int
    group_size: int | None  # None for one group in each channel
    zero_point: bool
    # Stored columns before the first real one. They keep a part of a larger weight on that weight's grid.
    lead: int = 0
    rotated: bool = False  # whether it has column scales, and stores the Hadamard transform of each block
    permuted: bool = False  # whether it has a column order, which names the input that each stored column meets

    def __post_init__(self) -> None:
        form = (self.bits, self.zero_point)
        has_half_blocks = self.group_size == HALF_BLOCK and form in _HALF_BLOCK_FORMS
        if not has_half_blocks and (*form, self.group_size) != (WIDE_BITS, False, BLOCK):
            _check_settings(self.bits, self.group_size)
        if min(self.n, self.k, self.lead) < 0:
            raise ValueError(f"a weight cannot have a negative size: {self}")

    @staticmethod
    def unsized(bits: int, group_size: int | None, zero_point: bool = False) -> "QuantFormat":
        """Settings that floats can be quantized to, for layers whose sizes are not known yet."""
        _check_settings(bits, group_size)
        return QuantFormat(0, 0, bits, group_size, zero_point)

    def sized(self, n: int, k: int) -> "QuantFormat":
        """The same settings, for a weight of n channels and k columns."""
        return replace(self, n=n, k=k)

    @cached_property
    def blocks(self) -> int:
        return _ceil_div(self.lead + self.k, BLOCK)

    @cached_property
    def group_blocks(self) -> int:
        """The number of blocks that a group lies in."""
        return max(1, self.blocks) if self.group_size is None else _ceil_div(self.group_size, BLOCK)

    @cached_property
    def groups(self) -> int:
        return 2 * self.blocks if self.group_size == HALF_BLOCK else _ceil_div(self.blocks, self.group_blocks)

    @cached_property
    def group_width(self) -> int:
        """The number of columns in a group."""
        return self.group_size or self.group_blocks * BLOCK

    @cached_property
    def codes_shape(self) -> tuple[int, ...]:
        return (count_panels(self.n), self.blocks, self.bits, PANEL)

    @cached_property
    def scales_shape(self) -> tuple[int, ...]:
        return (count_panels(self.n), self.groups, 2 if self.zero_point else 1, PANEL)

    @cached_property
    def column_scales_shape(self) -> tuple[int, ...]:
        return (self.blocks, BLOCK)

    @property
    def nbytes(self) -> int:
        halves = prod(self.scales_shape) + (prod(self.column_scales_shape) if self.rotated else 0)
        words = prod(self.codes_shape) + (self.k if self.permuted else 0)
        return torch.int32.itemsize * words + torch.int16.itemsize * halves

    @property
    def shared_zero(self) -> float:
        """The code that stands for 0 in a weight with no zero points."""
        return 0.5 if self.bits == 1 else 2 ** (self.bits - 1)

    def part(self, n: int, columns: range) -> "QuantFormat":
        """The format of n channels of some of this weight's columns, which keep their blocks and groups."""
        if self.permuted and len(columns) != self.k:
            raise ValueError("a permuted weight cannot be divided by its inputs")
        lead = columns.start % max(BLOCK, self.group_size or BLOCK) if columns else 0
        return replace(self, n=n, k=len(columns), lead=lead)

    def whole_groups(self, columns: range) -> range:
        """These columns, widened to the edges of their groups and blocks."""
        width = self.group_blocks * BLOCK
        return range(columns.start // width * width, min(_ceil_div(columns.stop, width) * width, self.k))


class PackedWeight(NamedTuple):
    """A quantized weight as the kernels read it, or a stack of them."""

    format: QuantFormat
    codes: Tensor  # int32
    scales: Tensor  # int16, which holds the bits of float16
    column_scales: Tensor | None = None  # int16, which holds the bits of bfloat16, if it is rotated
    column_order: Tensor | None = None  # int32, if it is permuted

    @staticmethod
    def empty(quant_format: QuantFormat, stack_shape: tuple[int, ...] = ()) -> "PackedWeight":
        """A weight on the CPU whose values are still to be written."""
        return PackedWeight(
            quant_format,
            allocate(stack_shape + quant_format.codes_shape, torch.int32),
            allocate(stack_shape + quant_format.scales_shape, torch.int16),
            allocate(stack_shape + quant_format.column_scales_shape, torch.int16) if quant_format.rotated else None,
            allocate((*stack_shape, quant_format.k), torch.int32) if quant_format.permuted else None,
        )

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        """Those that it has, by their fields' names."""
        return {name: each for name, each in zip(self._fields, self) if isinstance(each, Tensor)}

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.named_tensors.values())

    def expert(self, index: int) -> "PackedWeight":
        """One weight of a stack, which shares its memory."""
        return PackedWeight(self.format, **{name: each[index] for name, each in self.named_tensors.items()})

    def copy_(self, source: "PackedWeight") -> None:
        if source.format != self.format:
            raise ValueError(f"cannot copy a weight of {source.format} into one of {self.format}")
        for own, other in zip(self.tensors, source.tensors):
            own.copy_(other)

    def check(self, stack_shape: tuple[int, ...] = ()) -> None:
        """Raises unless the tensors have the shapes and dtypes of the format."""
        quant_format = self.format
        _check("codes", self.codes, torch.int32, stack_shape + quant_format.codes_shape)
        _check("scales", self.scales, torch.int16, stack_shape + quant_format.scales_shape)
        if quant_format.rotated != (self.column_scales is not None):
            raise ValueError("the packed weight is damaged: it needs column scales if it is rotated, and only then")
        if self.column_scales is not None:
            _check("column scales", self.column_scales, torch.int16, stack_shape + quant_format.column_scales_shape)
        if quant_format.permuted != (self.column_order is not None):
            raise ValueError("the packed weight is damaged: it needs a column order if it is permuted, and only then")
        if self.column_order is not None:
            _check("column indices", self.column_order, torch.int32, (*stack_shape, quant_format.k))

    def check_values(self) -> None:
        order = self.column_order
        if order is not None and (order.sort().values != torch.arange(self.format.k, device=order.device)).any():
            raise ValueError("the packed column order is damaged: it does not name each input once")
        named = {"scales": self.scales.view(torch.float16)}
        if self.column_scales is not None:
            named["column scales"] = self.column_scales.view(torch.bfloat16)
        for name, values in named.items():
            if not values.is_meta and not is_finite(values):
                raise ValueError(f"the packed {name} are damaged: they hold NaN or infinity")


def is_finite(values: Tensor) -> bool:
    """It takes a tenth of the time of `isfinite().all()`."""
    return not values.numel() or all(map(isfinite, values.aminmax()))


def _check(name: str, found: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if found.shape != shape or found.dtype != dtype or not found.is_contiguous():
        raise ValueError(
            f"the packed {name} are damaged: expected contiguous {dtype} of shape {shape}, "
            f"found {found.dtype} of shape {tuple(found.shape)}"
        )


@lru_cache(maxsize=1024)
def native_format(quant_format: QuantFormat) -> Format:
    """The format as the kernels take it."""
    return Format(
        n=quant_format.n,
        k=quant_format.k,
        lead=quant_format.lead,
        bits=quant_format.bits,
        group_blocks=quant_format.group_blocks,
        zero_point=quant_format.zero_point,
        has_half_groups=quant_format.group_size == HALF_BLOCK,
    )
