"""The sizes of a quantized weight. docs/quantization.md describes how it is stored."""

from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard._buffers import allocate
from anyshard._native import Format

PANEL = 16  # output channels that are stored together
BLOCK = 32  # columns that are stored together


def _ceil_div(count: int, unit: int) -> int:
    return (count + unit - 1) // unit


def count_panels(channels: int) -> int:
    return _ceil_div(channels, PANEL)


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

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 1 <= self.bits <= 8:
            raise ValueError(f"bits must be a whole number from 1 to 8, not {self.bits!r}")
        size = self.group_size
        if size is not None and (type(size) is not int or size <= 0 or size % BLOCK):
            raise ValueError(
                f"group_size must be a positive multiple of {BLOCK}, or None for one group per channel, not {size!r}"
            )
        if min(self.n, self.k, self.lead) < 0:
            raise ValueError(f"a weight cannot have a negative size: {self}")

    @staticmethod
    def unsized(bits: int, group_size: int | None, zero_point: bool = False) -> "QuantFormat":
        """Checked settings, for layers whose sizes are not known yet."""
        return QuantFormat(0, 0, bits, group_size, zero_point)

    def sized(self, n: int, k: int) -> "QuantFormat":
        """The same settings, for a weight of n channels and k columns."""
        return replace(self, n=n, k=k)

    @cached_property
    def blocks(self) -> int:
        return _ceil_div(self.lead + self.k, BLOCK)

    @cached_property
    def group_blocks(self) -> int:
        """The number of blocks in a group."""
        return max(1, self.blocks) if self.group_size is None else self.group_size // BLOCK

    @cached_property
    def groups(self) -> int:
        return _ceil_div(self.blocks, self.group_blocks)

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
        return torch.int32.itemsize * prod(self.codes_shape) + torch.int16.itemsize * halves

    @property
    def shared_zero(self) -> float:
        """The code that stands for 0 in a weight with no zero points."""
        return 0.5 if self.bits == 1 else 2 ** (self.bits - 1)

    def part(self, n: int, columns: range) -> "QuantFormat":
        """The format of n channels of some of this weight's columns, which keep their blocks and groups."""
        lead = columns.start % (self.group_size or BLOCK) if columns else 0
        return replace(self, n=n, k=len(columns), lead=lead)

    def whole_groups(self, columns: range) -> range:
        """These columns, widened to the edges of their groups."""
        width = self.group_blocks * BLOCK
        return range(columns.start // width * width, min(_ceil_div(columns.stop, width) * width, self.k))


class PackedWeight(NamedTuple):
    """A quantized weight as the kernels read it, or a stack of them."""

    format: QuantFormat
    codes: Tensor  # int32
    scales: Tensor  # int16, which holds the bits of float16
    column_scales: Tensor | None = None  # int16, which holds the bits of bfloat16, if it is rotated

    @staticmethod
    def empty(quant_format: QuantFormat, stack_shape: tuple[int, ...] = ()) -> "PackedWeight":
        """A weight on the CPU whose values are still to be written."""
        return PackedWeight(
            quant_format,
            allocate(stack_shape + quant_format.codes_shape, torch.int32),
            allocate(stack_shape + quant_format.scales_shape, torch.int16),
            allocate(stack_shape + quant_format.column_scales_shape, torch.int16) if quant_format.rotated else None,
        )

    @property
    def tensors(self) -> list[Tensor]:
        return [each for each in (self.codes, self.scales, self.column_scales) if each is not None]

    def expert(self, index: int) -> "PackedWeight":
        """One weight of a stack, which shares its memory."""
        return PackedWeight(self.format, *(each[index] for each in self.tensors))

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

    def check_finite(self) -> None:
        named = {"scales": self.scales.view(torch.float16)}
        if self.column_scales is not None:
            named["column scales"] = self.column_scales.view(torch.bfloat16)
        for name, values in named.items():
            if not values.is_meta and not values.isfinite().all():
                raise ValueError(f"the packed {name} are damaged: they hold NaN or infinity")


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
    )
