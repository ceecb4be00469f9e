"""Turns a layer's inputs into the float16 rows that meet its weight's tiles."""

import triton
import triton.language as tl

from anyshard.quant.gpu.rotation import rotate, widened
from anyshard.quant.gpu.unpacking import BLOCK, BLOCKS, COLUMNS, in_tile_order


@triton.jit
def divide_workspace(
    workspace: tl.tensor, rows: tl.tensor, blocks: tl.tensor, tiles: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The rounded rows, the scale of each, a counter for each tile of the output, and room for partial sums."""
    row_scales = workspace + rows.to(tl.int64) * tl.cdiv(blocks, BLOCKS) * (COLUMNS // 2)
    counters = row_scales + tl.cdiv(rows, 4) * 4
    sums = counters + tl.cdiv(tiles, 4) * 4
    return workspace.to(tl.pointer_type(tl.float16)), row_scales, counters.to(tl.pointer_type(tl.int32)), sums


def workspace_floats(rows: int, blocks: int, tiles: int, sums: int) -> int:
    """The size of what `divide_workspace` divides."""
    rounded = rows * triton.cdiv(blocks, BLOCKS.value) * (COLUMNS.value // 2)
    return rounded + triton.cdiv(rows, 4) * 4 + triton.cdiv(tiles, 4) * 4 + sums


@triton.jit
def _load_scaled(
    x: tl.tensor, column_scales: tl.tensor, column_order: tl.tensor, stored: tl.tensor, k: tl.tensor, lead: tl.tensor
) -> tl.tensor:
    """The inputs that meet these stored columns, times their column scales. Padding meets zeros."""
    column = stored - lead
    is_real = (column >= 0) & (column < k)
    if column_order is not None:
        column = tl.load(column_order + column, is_real, -1)
        is_real = (column >= 0) & (column < k)
    values = tl.load(x + column, is_real, 0).to(tl.float32)
    if column_scales is not None:
        values *= widened(tl.load(column_scales + stored, is_real, 0))
    return values


@triton.jit(do_not_specialize=["x_rows", "rows", "tiles", "expert_count"])
def round_rows(
    x: tl.tensor, column_scales: tl.tensor, column_order: tl.tensor, sources: tl.tensor, experts: tl.tensor,
    workspace: tl.tensor, x_rows: tl.tensor, rows: tl.tensor, tiles: tl.tensor, expert_count: tl.tensor,
    k: tl.tensor, lead: tl.tensor, blocks: tl.tensor, FORM: tl.constexpr, GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """Each program scales one row into float16's range, rotates it, and stores it in the order of a tile's columns."""
    row = tl.program_id(0).to(tl.int64)
    rounded, row_scales, counters, _ = divide_workspace(workspace, rows, blocks, tiles)
    if row == 0:
        for first in range(0, tiles, 256):
            tile = first + tl.arange(0, 256)
            tl.store(counters + tile, 0, tile < tiles)
    source, is_valid = row, True
    if experts is not None:
        source, expert = tl.load(sources + row), tl.load(experts + row)
        is_valid = (source >= 0) & (source < x_rows) & (expert >= 0) & (expert < expert_count)
        source, expert = tl.where(is_valid, source, 0), tl.where(is_valid, expert, 0)
        if column_scales is not None:
            column_scales += expert * blocks * BLOCK
        if column_order is not None:
            column_order += expert * k
    x += source * k
    width = tl.cdiv(blocks, BLOCKS) * COLUMNS
    offsets = tl.arange(0, GROUPS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]

    largest = 0  # magnitudes order as their bits do, and NaN is then the largest
    for first in range(0, width, GROUPS * COLUMNS):
        values = _load_scaled(x, column_scales, column_order, first + offsets, k, lead)
        largest = tl.maximum(largest, tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF))
    # A power of two brings it below 256, so that a sum of 128 still fits.
    exponent = tl.maximum((largest >> 23) - 7, 1)
    scale = (exponent << 23).to(tl.float32, bitcast=True)
    inverse = ((254 - exponent) << 23).to(tl.float32, bitcast=True)
    tl.store(row_scales + row, tl.where(is_valid & (largest < 0x7F800000), scale, float("nan")))

    for first in range(0, width, GROUPS * COLUMNS):
        stored = first + offsets
        values = _load_scaled(x, column_scales, column_order, stored, k, lead) * inverse
        if column_scales is not None:
            values = rotate(values, FORM.is_wide, tl.float16, None)
        tl.store(rounded + row * width + stored, in_tile_order(values.to(tl.float16), FORM.run), stored < width)
