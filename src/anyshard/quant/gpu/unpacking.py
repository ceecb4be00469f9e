"""Reads a tile of a packed weight into registers, in the layout of a tensor core's left operand.

A thread of a tensor core holds pairs of neighbouring columns, and a word's bytes 0 and 2, or 1 and 3, become such a
pair with one mask. So a tile has each block's columns in another order than the weight: see `column_at`.
"""

from typing import Any

import triton
import triton.language as tl

from anyshard.spec import quant_format as sizes
from anyshard.spec.quant_format import QuantFormat

PANEL, BLOCK, LONG_BITS = map(tl.constexpr, (sizes.PANEL, sizes.BLOCK, sizes.LONG_BITS))


def format_arguments(quant_format: QuantFormat) -> dict[str, Any]:
    """The arguments that describe a format to the kernels that call `load_tile`."""
    return {
        "n": quant_format.n,
        "blocks": quant_format.blocks,
        "group_blocks": quant_format.group_blocks,
        "BITS": quant_format.bits,
        "ZERO": None if quant_format.zero_point else quant_format.shared_zero,
        "HALF_GROUPS": quant_format.group_size == sizes.HALF_BLOCK,
    }


@triton.jit
def column_at(place: tl.tensor) -> tl.tensor:
    """The column of a block that a tile has at this place."""
    return (place & 16) | (place & 7) << 1 | (place >> 3) & 1


@triton.jit
def _load_plane(
    words: tl.tensor, blocks_left: tl.tensor,
    BITS: tl.constexpr, BLOCKS: tl.constexpr, FIRST: tl.constexpr, WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """For each quad of half a block, its word among the WIDTH from FIRST on, as (panel, block, quad, channel)."""
    index = tl.arange(0, BLOCKS * 4 * PANEL)[None, :]  # flat, so that Triton sees long runs
    block = index // (4 * PANEL)
    plane = tl.load(words + (block * (BITS * PANEL) + FIRST * PANEL + index % (WIDTH * PANEL)), block < blocks_left, 0)
    return plane.reshape(words.shape[0], BLOCKS, 4, PANEL)


@triton.jit
def _load_bytes(
    words: tl.tensor, blocks_left: tl.tensor,
    BITS: tl.constexpr, BLOCKS: tl.constexpr, HALF: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The fields of COUNT bits that start at word FIRST, for one half of each block, a byte each."""
    if COUNT == 8:
        fields = _load_plane(words, blocks_left, BITS, BLOCKS, 4 * HALF, 4)
    else:
        WIDTH: tl.constexpr = 4 if COUNT >= 4 else 2 if COUNT >= 2 else 1
        fields = _load_plane(words, blocks_left, BITS, BLOCKS, FIRST, WIDTH)
        if WIDTH < 4:
            fields >>= tl.arange(0, 4)[None, None, :, None] // WIDTH * WIDTH
        fields = (fields >> 4 * HALF) & ((1 << WIDTH) - 1) * 0x01010101
        if COUNT > WIDTH:
            fields |= _load_bytes(words, blocks_left, BITS, BLOCKS, HALF, FIRST + WIDTH, COUNT - WIDTH) << WIDTH
    return fields


@triton.jit
def _load_raised(
    words: tl.tensor, blocks_left: tl.tensor,
    BITS: tl.constexpr, BLOCKS: tl.constexpr, HALF: tl.constexpr, ODD: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """1024 more than the codes of the even or the odd columns of half a block, as pairs of float16."""
    LOW: tl.constexpr = BITS // 2 if BITS == LONG_BITS else BITS
    pairs = _load_bytes(words, blocks_left, BITS, BLOCKS, HALF, 0, LOW) >> 8 * ODD & 0x00FF00FF
    if BITS == LONG_BITS:
        pairs |= (_load_bytes(words, blocks_left, BITS, BLOCKS, HALF, LOW, LOW) >> 8 * ODD & 0x00FF00FF) << LOW
    # Setting the bits of 1024 is far faster than converting. The compiler cannot tell that this is a constant, so
    # it stays in a register, and one instruction both masks and sets.
    pairs |= tl.where(tl.num_programs(2) == 1, 0x64006400, 0)
    return tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16)).to(tl.float16, bitcast=True)


@triton.jit
def _load_half(
    words: tl.tensor, grid: tl.tensor, is_real: tl.tensor, blocks_left: tl.tensor,
    BITS: tl.constexpr, ZERO: tl.constexpr, BLOCKS: tl.constexpr, HALF: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    even = _load_raised(words, blocks_left, BITS, BLOCKS, HALF, 0)
    raised = tl.join(even, _load_raised(words, blocks_left, BITS, BLOCKS, HALF, 1)).to(DTYPE)
    if ZERO is None:
        levels = raised - 1024 - _load_by_channel(grid + PANEL, is_real, BLOCKS).to(DTYPE)
    elif BITS == 1:  # float16 cannot hold 1024.5
        levels = raised - 1024 - ZERO
    else:
        levels = raised - (1024 + ZERO)
    return levels * _load_by_channel(grid, is_real, BLOCKS).to(DTYPE)


@triton.jit
def _load_by_channel(grid: tl.tensor, is_real: tl.tensor, BLOCKS: tl.constexpr) -> tl.tensor:
    return tl.load(grid, is_real, 0).to(tl.float16, bitcast=True).reshape(grid.shape[0], BLOCKS, 1, PANEL, 1, 1)


@triton.jit
def load_tile(
    codes: tl.tensor, scales: tl.tensor, expert: tl.tensor, first_channel: tl.tensor, first_block: tl.tensor,
    n: tl.tensor, blocks: tl.tensor, group_blocks: tl.tensor,
    BITS: tl.constexpr, ZERO: tl.constexpr, HALF_GROUPS: tl.constexpr,
    CHANNELS: tl.constexpr, BLOCKS: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """`scale * (code - zero point)`, of shape (CHANNELS, BLOCKS * 32). Blocks past the last are zeros."""
    GRID: tl.constexpr = 2 * PANEL if ZERO is None else PANEL  # a group's scales, and any zero points
    HALVES: tl.constexpr = 2 if HALF_GROUPS else 1
    panels, groups = tl.cdiv(n, PANEL), tl.cdiv(blocks, group_blocks) * HALVES
    panel = tl.minimum(first_channel // PANEL + tl.arange(0, CHANNELS // PANEL), panels - 1)
    panel = (panel.to(tl.int64) + expert * panels)[:, None]
    words = codes + panel * blocks * (BITS * PANEL) + first_block * (BITS * PANEL)
    index = tl.arange(0, BLOCKS * PANEL)[None, :]
    block = first_block + index // PANEL
    grid = scales + panel * groups * GRID + (block // group_blocks * (HALVES * GRID) + index % PANEL)
    left = blocks - first_block
    low = _load_half(words, grid, block < blocks, left, BITS, ZERO, BLOCKS, 0, DTYPE)
    high = _load_half(words, grid + (HALVES - 1) * GRID, block < blocks, left, BITS, ZERO, BLOCKS, 1, DTYPE)
    # From (panel, block, quad, channel, pair, odd, half) to (panel, channel, block, half, odd, quad, pair).
    return tl.join(low, high).permute(0, 3, 1, 6, 5, 2, 4).reshape(CHANNELS, BLOCKS * BLOCK)
