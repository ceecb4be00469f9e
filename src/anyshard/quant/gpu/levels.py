"""Turns a block's words into its levels. csrc/kernels/matmul/format.h describes them.

Each function takes a tuple of a block's words, of which each is a tensor with an element for each channel and block.
"""

import triton
import triton.language as tl

from anyshard.quant.gpu import instructions
from anyshard.spec import quant_format

LONG_BITS = tl.constexpr(quant_format.LONG_BITS)
EACH_BYTE, EACH_NIBBLE = tl.constexpr(0x01010101), tl.constexpr(0x11111111)
RAISED = tl.constexpr(1024)  # the float16 whose last bit is worth 1, and whose high byte is 0x64


@triton.jit
def _join_planes(
    words: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, QUAD: tl.constexpr, EACH: tl.constexpr
) -> tl.tensor:
    """COUNT bits of a quad's codes, from word FIRST on, in bytes. In nibbles, they alternate with quad QUAD + 4's."""
    WIDTH: tl.constexpr = 8 if COUNT == 8 else 4 if COUNT >= 4 else 2 if COUNT >= 2 else 1
    fields = words[FIRST + QUAD % WIDTH] >> QUAD // WIDTH * WIDTH & ((1 << WIDTH) - 1) * EACH
    if COUNT > WIDTH:
        fields |= _join_planes(words, FIRST + WIDTH, COUNT - WIDTH, QUAD, EACH) << WIDTH
    return fields


@triton.jit
def _sequence(words: tl.tuple, earlier: tl.tuple, FORM: tl.constexpr, QUAD: tl.constexpr) -> tl.tensor:
    """The low 4 bits of quads QUAD and QUAD + 4, in nibbles. Quads -2 and -1 are the last of the `earlier` block."""
    COUNT: tl.constexpr = 4 if FORM.bits > 4 else FORM.bits
    if QUAD < 0:
        low = _join_planes(earlier, 0, COUNT, QUAD + 4, EACH_NIBBLE) >> 4
        high = _join_planes(words, 0, COUNT, QUAD + 4, EACH_NIBBLE) << 4
        nibbles = low & 0x0F0F0F0F | high & 0xF0F0F0F0
    else:
        nibbles = _join_planes(words, 0, COUNT, QUAD, EACH_NIBBLE)
    return nibbles


@triton.jit
def _pick_of_eight(indices: tl.tensor, FORM: tl.constexpr, FIRST: tl.constexpr) -> tl.tensor:
    low = instructions.in_register(FORM.table >> 8 * FIRST & 0xFFFFFFFF, indices)
    high = tl.full((), FORM.table >> 8 * FIRST + 32 & 0xFFFFFFFF, tl.uint32)
    return instructions.pick_bytes(low, high, indices)


@triton.jit
def _pick_by_bit(unset: tl.tensor, is_set: tl.tensor, nibbles: tl.tensor) -> tl.tensor:
    return instructions.pick_bytes(unset, is_set, (nibbles & 0x1111) << 2 | 0x3210)


@triton.jit
def _look_up(indices: tl.tensor, FORM: tl.constexpr, FIRST: tl.constexpr) -> tl.tensor:
    """A byte for each of the low four nibbles, from up to 16 of the table's levels, from FIRST on."""
    if FORM.bits <= 3:
        levels = _pick_of_eight(indices, FORM, FIRST)
    elif FORM.level_bits < 8:  # so an index that is out of a half's range gives 0
        levels = _pick_of_eight(indices, FORM, FIRST) | _pick_of_eight(indices ^ 0x8888, FORM, FIRST + 8)
    else:
        low = indices & 0x7777
        levels = _pick_by_bit(_pick_of_eight(low, FORM, FIRST), _pick_of_eight(low, FORM, FIRST + 8), indices >> 3)
    return levels


@triton.jit
def _levels_of_table(
    words: tl.tuple, earlier: tl.tuple, FORM: tl.constexpr, QUAD: tl.constexpr, PAIR: tl.constexpr
) -> tl.tensor:
    """Two columns of quad QUAD in the even bytes, and those of quad QUAD + 4 in the odd ones."""
    indices = _sequence(words, earlier, FORM, QUAD)
    if FORM.is_trellis:
        indices ^= _sequence(words, earlier, FORM, QUAD - 2)
    levels = _look_up(indices >> 16 * PAIR, FORM, 0)
    if FORM.bits > 4:
        levels = _pick_by_bit(levels, _look_up(indices >> 16 * PAIR, FORM, 16), words[4] >> QUAD + 16 * PAIR)
    if FORM.is_trellis:
        mirror = instructions.in_register((1 << FORM.level_bits) - 1 << 8, levels)
        is_odd = _sequence(words, earlier, FORM, QUAD - 1) & EACH_NIBBLE
        levels ^= instructions.pick_bytes(mirror, mirror, is_odd >> 16 * PAIR)
    return levels


@triton.jit
def raised_levels(words: tl.tuple, earlier: tl.tuple, FORM: tl.constexpr, COLUMN: tl.constexpr) -> tl.tensor:
    """RAISED more than the levels of an even column and the next, as a pair of float16.

    Setting its bits is far faster than converting.
    """
    QUAD: tl.constexpr = COLUMN // 4
    PAIR: tl.constexpr = COLUMN // 2 % 2
    LOW_BITS: tl.constexpr = FORM.bits // 2 if FORM.bits == LONG_BITS else FORM.bits
    if FORM.table:
        levels = _levels_of_table(words, earlier, FORM, QUAD % 4, PAIR)
        selectors = tl.full((), 0x4240 + QUAD // 4 * 0x0101, tl.uint32)
    else:
        levels = _join_planes(words, 0, LOW_BITS, QUAD, EACH_BYTE)
        selectors = tl.full((), 0x4140 + PAIR * 0x0202, tl.uint32)
    pairs = instructions.pick_bytes(levels, instructions.in_register(0x64, levels), selectors)
    if FORM.bits == LONG_BITS:
        high = _join_planes(words, LOW_BITS, LOW_BITS, QUAD, EACH_BYTE)
        pairs |= instructions.pick_bytes(high, tl.full((), 0, tl.uint32), selectors) << LOW_BITS
    return pairs
