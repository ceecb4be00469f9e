"""Reads 128 columns of some channels into registers, in the layout of a tensor core's left operand.

There, four threads share a row, and take turns to hold a run of its columns. A thread decodes fastest if it has a whole
block, so a tile's columns are a run of each block in turn. It also holds rows 8 apart, which it reads fastest if they
are neighbours, so a panel's even channels come before its odd ones.
"""

import triton
import triton.language as tl

from anyshard.quant.gpu import instructions
from anyshard.quant.gpu.levels import RAISED, raised_levels
from anyshard.spec import quant_format, schemes

PANEL, BLOCK, COLUMNS = map(tl.constexpr, (quant_format.PANEL, quant_format.BLOCK, schemes.WIDE_GROUP))
BLOCKS = tl.constexpr(schemes.WIDE_GROUP // quant_format.BLOCK)


@triton.jit
def in_tile_order(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    """Puts rows of 128 columns into the order of a tile's."""
    return values.reshape(values.shape[0], BLOCKS, BLOCK // RUN, RUN).permute(0, 2, 1, 3).reshape(values.shape)


@triton.jit
def in_column_order(values: tl.tensor, RUN: tl.constexpr) -> tl.tensor:
    return values.reshape(values.shape[0], BLOCK // RUN, BLOCKS, RUN).permute(0, 2, 1, 3).reshape(values.shape)


@triton.jit
def in_channel_order(values: tl.tensor) -> tl.tensor:
    """Puts a tile's rows, or those of its product, into the order of their channels."""
    by_panel = values.reshape(values.shape[0] // PANEL, 2, PANEL // 2, values.shape[1])
    return by_panel.permute(0, 2, 1, 3).reshape(values.shape)


@triton.jit
def panels_at(
    codes: tl.tensor, scales: tl.tensor, expert: tl.tensor, first_channel: tl.tensor, n: tl.tensor, blocks: tl.tensor,
    FORM: tl.constexpr, CHANNELS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Where the codes and the scales of each of a tile's panels start, as columns. Any past the last repeat it."""
    panels, groups = tl.cdiv(n, PANEL), (blocks - 1) // FORM.group_blocks + 1
    panel = tl.minimum(first_channel // PANEL + tl.arange(0, CHANNELS // PANEL), panels - 1)
    panel = (panel.to(tl.int64) + expert * panels)[:, None]
    return codes + panel * blocks * (FORM.bits * PANEL), scales + panel * groups * (FORM.group_fields * PANEL)


@triton.jit
def _load_words(codes: tl.tensor, is_real: tl.tensor, shift: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    words = ((tl.load(codes + (COUNT - 1) * PANEL, is_real, 0) << shift).to(tl.uint32, bitcast=True),)
    if COUNT > 1:
        words = _load_words(codes, is_real, shift, COUNT - 1) + words
    return words


@triton.jit
def _load_grid(
    grid: tl.tensor, block: tl.tensor, is_real: tl.tensor,
    FORM: tl.constexpr, SPAN: tl.constexpr, FIELD: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Field 0 is the scale of one span of each block, and field 1 its zero point or its minimum."""
    FLOATS: tl.constexpr = 2 if FORM.zero is None else 1
    FIRST: tl.constexpr = 0 if FORM.factor_bits else SPAN * FLOATS
    values = tl.load(grid + (FIRST + FIELD) * PANEL, is_real, 0).to(tl.float16, bitcast=True).to(DTYPE)
    if FORM.factor_bits:
        EACH: tl.constexpr = FORM.spans * FLOATS * FORM.factor_bits  # of a block's bits: 8 or 16
        factors = tl.load(grid + (FLOATS + block % FORM.group_blocks * EACH // 16) * PANEL, is_real, 0).to(tl.int32)
        factors >>= block % 2 * 8 if EACH == 8 else (SPAN * FLOATS + FIELD) * FORM.factor_bits
        factors = factors & (1 << FORM.factor_bits) - 1 if FORM.zero is None else factors << 24 >> 24  # signed
        values *= factors.to(DTYPE)
    return values


@triton.jit
def _halves(pairs: tl.tensor) -> tl.tensor:
    return tl.join(pairs.to(tl.uint16), (pairs >> 16).to(tl.uint16)).to(tl.float16, bitcast=True)


@triton.jit
def _twice(values: tl.tensor) -> tl.tensor:
    return values.to(tl.uint16, bitcast=True).to(tl.uint32) * 0x10001


@triton.jit
def _multiply_add(pairs: tl.tensor, factor: tl.tensor, addend: tl.tensor) -> tl.tensor:
    """A pair of float16 is a word, and a pair of float32 the last dim."""
    if pairs.dtype == tl.uint32:
        result = instructions.multiply_add_pairs(pairs, _twice(factor), _twice(addend))
    else:
        result = pairs * factor.expand_dims(-1) + addend.expand_dims(-1)
    return result


@triton.jit
def _weights(
    words: tl.tuple, earlier: tl.tuple, scale: tl.tensor, offset: tl.tensor,
    FORM: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """COUNT columns of each block, from FIRST on. Each bit of a column's index is a new dim, the lowest first."""
    if COUNT > 2:
        low = _weights(words, earlier, scale, offset, FORM, FIRST, COUNT // 2)
        weights = tl.join(low, _weights(words, earlier, scale, offset, FORM, FIRST + COUNT // 2, COUNT // 2))
    else:
        pairs, one = raised_levels(words, earlier, FORM, FIRST), tl.full(scale.shape, 1, scale.dtype)
        if scale.dtype == tl.float32:
            pairs = _halves(pairs).to(tl.float32)
        # float16 cannot hold the sum of RAISED and a fraction.
        ZERO: tl.constexpr = 0 if FORM.zero is None or FORM.bits == 1 else FORM.zero
        pairs = _multiply_add(pairs, one, tl.full(scale.shape, -RAISED - ZERO, scale.dtype))
        if FORM.zero is None and FORM.factor_bits:
            pairs = _multiply_add(pairs, scale, -offset)
        else:
            if ZERO == 0:
                pairs = _multiply_add(pairs, one, -offset)
            pairs = _multiply_add(pairs, scale, tl.zeros_like(scale))
        weights = pairs if scale.dtype == tl.float32 else _halves(pairs)
    return weights


@triton.jit
def _load_half(
    words: tl.tuple, earlier: tl.tuple, grid: tl.tensor, block: tl.tensor, is_real: tl.tensor,
    FORM: tl.constexpr, HALF: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    scale = _load_grid(grid, block, is_real, FORM, HALF % FORM.spans, 0, DTYPE)
    if FORM.zero is None:
        offset = _load_grid(grid, block, is_real, FORM, HALF % FORM.spans, 1, DTYPE)
    else:
        offset = tl.full(scale.shape, FORM.zero, DTYPE)
    return _weights(words, earlier, scale, offset, FORM, HALF * BLOCK // 2, BLOCK // 2)


@triton.jit
def load_tile(
    codes: tl.tensor, scales: tl.tensor, first_block: tl.tensor, blocks: tl.tensor,
    FORM: tl.constexpr, DTYPE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The stored values of the panels that `panels_at` gave, in 4 blocks. Any past the last are zeros."""
    index = tl.arange(0, BLOCKS * PANEL)[None, :]
    # Triton gives each thread two of these in turn. They are those that it multiplies, so no weight changes threads.
    own, lane, left = index // 2 % BLOCKS, index // (2 * BLOCKS) * 2 + index % 2, blocks - first_block
    first = codes + first_block * (FORM.bits * PANEL) + lane
    words = _load_words(first + own * (FORM.bits * PANEL), own < left, 0, FORM.bits)
    earlier = words
    if FORM.is_trellis:  # where a group starts, each byte goes on from the one below it in the last block
        before, shift = (own - 1) & (tl.minimum(left, BLOCKS) - 1), tl.where(own == 0, 8, 0)
        earlier = _load_words(first + before * (FORM.bits * PANEL), own < left, shift, FORM.bits)
    block = first_block + own
    grid = scales + (block // FORM.group_blocks * (FORM.group_fields * PANEL) + lane)
    low = _load_half(words, earlier, grid, block, own < left, FORM, 0, DTYPE)
    tile = tl.join(low, _load_half(words, earlier, grid, block, own < left, FORM, 1, DTYPE))
    # The dims are the panel, the pair of channels, the block, which of them, and the five bits of the column.
    tile = tile.reshape(codes.shape[0], PANEL // 2, BLOCKS, 2, 2, 2, 2, 2, 2)
    tile = tile.permute(0, 3, 1, 8, 7, 6, 5, 2, 4) if FORM.run == 2 else tile.permute(0, 3, 1, 8, 7, 6, 2, 5, 4)
    return tile.reshape(codes.shape[0] * PANEL, COLUMNS)
