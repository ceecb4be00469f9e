"""Multiplies rounded rows by a packed weight, or each by its expert's, on tensor cores.

The weight is the left operand, since only that one can come from registers.
"""

import triton
import triton.language as tl

from anyshard.quant.gpu.activations import divide_workspace
from anyshard.quant.gpu.unpacking import BLOCK, BLOCKS, COLUMNS, PANEL, in_channel_order, load_tile, panels_at


@triton.jit
def _sum_blocks(
    rounded: tl.tensor, row: tl.tensor, is_own: tl.tensor, codes: tl.tensor, scales: tl.tensor,
    start: tl.tensor, stop: tl.tensor, blocks: tl.tensor, FORM: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The products of some panels over blocks `start` to `stop`, of shape (channels, rows)."""
    sums = tl.zeros((codes.shape[0] * PANEL, row.shape[0]), tl.float32)
    inputs = rounded + row[None, :].to(tl.int64) * tl.cdiv(blocks, BLOCKS) * COLUMNS + tl.arange(0, COLUMNS)[:, None]
    for block in range(start, stop, BLOCKS):
        x = tl.load(inputs + block * BLOCK, is_own[None, :], 0)
        sums = tl.dot(load_tile(codes, scales, block, blocks, FORM, tl.float16), x, sums)
    return in_channel_order(sums)


@triton.jit
def _store(
    sums: tl.tensor, row_scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    channel: tl.tensor, row: tl.tensor, is_own: tl.tensor, n: tl.tensor,
) -> None:  # fmt: skip
    results = sums * tl.load(row_scales + row, is_own)[None, :]
    if bias is not None:
        results += tl.load(bias + channel, channel < n).to(tl.float32)[:, None]
    tl.store(out + row[None, :].to(tl.int64) * n + channel[:, None], results, is_own[None, :] & (channel < n)[:, None])


@triton.jit(do_not_specialize=["rows", "tiles"], do_not_specialize_on_alignment=["bias"])
def multiply_tiles(
    workspace: tl.tensor, codes: tl.tensor, scales: tl.tensor, bias: tl.tensor, out: tl.tensor,
    rows: tl.tensor, tiles: tl.tensor, n: tl.tensor, blocks: tl.tensor, FORM: tl.constexpr,
    ROWS: tl.constexpr, CHANNELS: tl.constexpr, SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Axis 0 of the grid has the tiles of the output, and axis 1 splits the columns among SPLITS programs."""
    tile, split, row_tiles = tl.program_id(0), tl.program_id(1), tl.cdiv(rows, ROWS)
    first_channel, row = tile // row_tiles * CHANNELS, tile % row_tiles * ROWS + tl.arange(0, ROWS)
    rounded, row_scales, counters, partial_sums = divide_workspace(workspace, rows, blocks, tiles)
    share = tl.cdiv(blocks, BLOCKS * SPLITS) * BLOCKS
    start, stop = split * share, tl.minimum((split + 1) * share, blocks)
    codes, scales = panels_at(codes, scales, 0, first_channel, n, blocks, FORM, CHANNELS)
    sums = _sum_blocks(rounded, row, row < rows, codes, scales, start, stop, blocks, FORM)
    if SPLITS > 1:
        # The last program to finish adds up the parts, always in one order.
        offsets = tl.arange(0, ROWS)[None, :] * CHANNELS + tl.arange(0, CHANNELS)[:, None]
        parts, mask = partial_sums + tile * (SPLITS * ROWS * CHANNELS) + offsets, (row < rows)[None, :]
        tl.store(parts + split * (ROWS * CHANNELS), sums, mask)
        tl.debug_barrier()
        if tl.atomic_add(counters + tile, 1) < SPLITS - 1:
            return
        sums = tl.zeros_like(sums)
        for part in tl.static_range(SPLITS):
            sums += tl.load(parts + part * (ROWS * CHANNELS), mask, 0, cache_modifier=".cg")
    _store(sums, row_scales, bias, out, first_channel + tl.arange(0, CHANNELS), row, row < rows, n)


@triton.jit(do_not_specialize=["rows", "tiles", "expert_count"])
def multiply_expert_tiles(
    workspace: tl.tensor, codes: tl.tensor, scales: tl.tensor, experts: tl.tensor, out: tl.tensor,
    rows: tl.tensor, tiles: tl.tensor, expert_count: tl.tensor,
    n: tl.tensor, blocks: tl.tensor, FORM: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Axis 0 of the grid has the tiles of the output. The programs along axis 1 share a tile's runs of one expert."""
    tile, row_tiles = tl.program_id(0), tl.cdiv(rows, ROWS)
    first_channel, row = tile // row_tiles * CHANNELS, tile % row_tiles * ROWS + tl.arange(0, ROWS)
    rounded, row_scales, _, _ = divide_workspace(workspace, rows, blocks, tiles)
    chosen = tl.load(experts + row, row < rows, 0)
    is_later = (row % ROWS > 0) & (row < rows)
    run = tl.cumsum((is_later & (chosen != tl.load(experts + row - 1, is_later, 0))).to(tl.int32))
    for own_run in range(tl.program_id(1), tl.max(run) + 1, tl.num_programs(1)):
        is_own = (run == own_run) & (row < rows)
        expert = tl.minimum(tl.max(tl.where(is_own & (chosen > 0), chosen, 0)), expert_count - 1)
        own_codes, own_scales = panels_at(codes, scales, expert, first_channel, n, blocks, FORM, CHANNELS)
        sums = _sum_blocks(rounded, row, is_own, own_codes, own_scales, 0, blocks, blocks, FORM)
        _store(sums, row_scales, None, out, first_channel + tl.arange(0, CHANNELS), row, is_own, n)
