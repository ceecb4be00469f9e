"""The sizes of a quantized weight. docs/quantization.md describes how it is stored."""

import sys
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from math import prod

from anyshard._native import Format
from anyshard.spec.schemes import FACTOR_GROUP, SCHEMES, TRELLIS, WIDE_GROUP

PANEL = 16  # output channels that are stored together
BLOCK = 32  # columns that are stored together
# Only codes from other tools' files come in groups of half a block, or are wider than a byte.
HALF_BLOCK = BLOCK // 2
LONG_BITS = 10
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
    rotated: bool = False  # whether it has column scales, and stores the Hadamard transform of its columns
    permuted: bool = False  # whether it has a column order, which names the input that each stored column meets
    scheme: str | None = None  # a key of SCHEMES, or None for uniform codes in groups of any size

    def __post_init__(self) -> None:
        form = (self.bits, self.zero_point)
        has_half_blocks = self.group_size == HALF_BLOCK and form in _HALF_BLOCK_FORMS
        if self.scheme is not None:
            self._check_scheme(self.scheme)
        elif not has_half_blocks and (*form, self.group_size) != (LONG_BITS, False, BLOCK):
            _check_settings(self.bits, self.group_size)
        if min(self.n, self.k, self.lead) < 0:
            raise ValueError(f"a weight cannot have a negative size: {self}")

    def _check_scheme(self, name: str) -> None:
        if (scheme := SCHEMES.get(name)) is None:
            raise ValueError(f"no weight format is named {name!r}: it may be that of a newer anyshard")
        expected = scheme.group_size, scheme.has_minimums, 0, scheme.is_wide, False
        found = self.group_size, self.zero_point, self.lead, self.rotated, self.permuted
        if self.bits not in scheme.tables or found != expected:
            raise ValueError(f"these settings do not suit their scheme: {self}")

    @staticmethod
    def of_scheme(name: str, bits: int | None = None) -> "QuantFormat":
        """Unsized. A scheme that has only one width needs no `bits`."""
        scheme = SCHEMES[name]
        return QuantFormat.as_listed(bits or min(scheme.tables), scheme.group_size, scheme.has_minimums, name)

    @staticmethod
    def as_listed(bits: int, group_size: int | None, zero_point: bool, scheme: str | None) -> "QuantFormat":
        """Unsized, from what a folder's index says. It is rotated only if its scheme must be."""
        is_wide = scheme in SCHEMES and SCHEMES[scheme].is_wide
        return QuantFormat(0, 0, bits, group_size, zero_point, rotated=is_wide, scheme=scheme)

    @staticmethod
    def unsized(bits: int, group_size: int | None, zero_point: bool = False) -> "QuantFormat":
        """Settings that floats can be quantized to, for layers whose sizes are not known yet."""
        _check_settings(bits, group_size)
        return QuantFormat(0, 0, bits, group_size, zero_point)

    def sized(self, n: int, k: int) -> "QuantFormat":
        """The same settings, for a weight of n channels and k columns."""
        return replace(self, n=n, k=k)

    @cached_property
    def span(self) -> int:
        """The number of columns that one integer sum covers."""
        return SCHEMES[self.scheme].span if self.scheme else min(BLOCK, self.group_size or BLOCK)

    @cached_property
    def is_wide(self) -> bool:
        """Whether each group, and not each block, is rotated and has one scale of activations."""
        return self.scheme is not None and SCHEMES[self.scheme].is_wide

    @cached_property
    def has_factors(self) -> bool:
        """Whether its scales have two levels. Zero points then stand for minimums."""
        return self.scheme is not None and self.group_size == FACTOR_GROUP

    @cached_property
    def table(self) -> tuple[int, ...]:
        """Each code's level, or nothing if the codes are their own."""
        return SCHEMES[self.scheme].tables[self.bits] if self.scheme else ()

    @cached_property
    def level_bits(self) -> int:
        return (self.scheme and SCHEMES[self.scheme].level_bits) or self.bits

    @cached_property
    def blocks(self) -> int:
        unit = WIDE_GROUP // 2 if self.is_wide else BLOCK
        return _ceil_div(self.lead + self.k, unit) * unit // BLOCK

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
    def float_fields(self) -> int:
        """How many of a group's 16-bit fields are floats. The others hold its factors."""
        return 2 if self.zero_point else 1

    @cached_property
    def factor_bits(self) -> int:
        return 4 if self.zero_point and self.span == HALF_BLOCK else 8

    @cached_property
    def scales_shape(self) -> tuple[int, ...]:
        factors = FACTOR_GROUP // self.span * self.float_fields if self.has_factors else 0
        return (count_panels(self.n), self.groups, self.float_fields + factors * self.factor_bits // 16, PANEL)

    @cached_property
    def column_scales_shape(self) -> tuple[int, ...]:
        return (self.blocks, BLOCK)

    @property
    def nbytes(self) -> int:
        halves = prod(self.scales_shape) + (prod(self.column_scales_shape) if self.rotated else 0)
        words = prod(self.codes_shape) + (self.k if self.permuted else 0)
        return 4 * words + 2 * halves

    @property
    def shared_zero(self) -> float:
        """The level that stands for 0 in a weight with no zero points."""
        return 0.5 if self.bits == 1 else 2 ** (self.level_bits - 1)

    @property
    def needs_all_inputs(self) -> bool:
        """Whether ranks may divide it only by its outputs."""
        return self.permuted or self.scheme is not None

    def part(self, n: int, columns: range) -> "QuantFormat":
        """The format of n channels of some of this weight's columns, which keep their blocks and groups."""
        if self.needs_all_inputs and len(columns) != self.k:
            raise ValueError(f"a {self.scheme or 'permuted'} weight cannot be divided by its inputs")
        lead = columns.start % max(BLOCK, self.group_size or BLOCK) if columns else 0
        return replace(self, n=n, k=len(columns), lead=lead)

    def whole_groups(self, columns: range) -> range:
        """These columns, widened to the edges of their groups and blocks."""
        width = self.group_blocks * BLOCK
        return range(columns.start // width * width, min(_ceil_div(columns.stop, width) * width, self.k))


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
        has_half_groups=quant_format.span == HALF_BLOCK,
        has_factors=quant_format.has_factors,
        is_wide=quant_format.is_wide,
        is_trellis=quant_format.scheme == TRELLIS,
        level_bits=quant_format.level_bits,
        table=quant_format.table,
    )
