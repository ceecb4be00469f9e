"""Turns the blocks of each GGUF type into codes and scales."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gguf
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from gguf.quants import IQ4_NL
from torch import Tensor

from anyshard.convert.formats.foreign.bit_fields import byte_fields, look_up
from anyshard.convert.formats.foreign.codes import Codes, rounded
from anyshard.convert.formats.foreign.mxfp4 import MXFP4_FORMAT, mxfp4_codes
from anyshard.quant import BLOCK, HALF_BLOCK, QuantFormat, is_finite

FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16, Type.F64: torch.float64}

# The codes, the scales and any zero points of (blocks, bytes) data, with a row for each block.
Parts = tuple[Tensor, Tensor, Tensor | None]


class BlockType(NamedTuple):
    format: QuantFormat  # that in which anyshard holds it
    parts: Callable[[Tensor], Parts]


def codes_of(kind: Type, data: Tensor) -> Codes:
    """Takes the bytes of some rows."""
    quant_format, parts = BLOCK_TYPES[kind]
    codes, scales, zero_points = parts(data.view(-1, GGML_QUANT_SIZES[kind][1]))
    by_row = len(data), -1
    zero_points = None if zero_points is None else zero_points.reshape(by_row)
    return Codes(quant_format, codes.reshape(by_row), scales.reshape(by_row), zero_points)


def _half(field: Tensor) -> Tensor:
    return field.contiguous().view(torch.float16).float()


def _with_minimums(codes: Tensor, scales: Tensor, minimums: Tensor) -> Parts:
    """For weights of the form `scale * code + minimum`."""
    zero_points = -minimums / scales
    if is_finite(zero_points.half()):
        return codes, scales, zero_points
    # A group with no scale to speak of has no zero point that float16 holds. It is one step of its minimum.
    is_flat = ~zero_points.half().isfinite() & scales.isfinite()
    codes = codes.unflatten(1, (scales.shape[1], -1)) * ~is_flat[..., None]
    return codes, scales.where(~is_flat, minimums), zero_points.where(~is_flat, -1)


def _five_bits(high: Tensor, low: Tensor) -> Tensor:
    return byte_fields(low, 4, run=16) | byte_fields(high, 1) << 4


def _q4_0(blocks: Tensor) -> Parts:
    scale, codes = blocks.split([2, 16], dim=1)
    return byte_fields(codes, 4, run=16), _half(scale), None


def _q4_1(blocks: Tensor) -> Parts:
    scale, minimum, codes = blocks.split([2, 2, 16], dim=1)
    return _with_minimums(byte_fields(codes, 4, run=16), _half(scale), _half(minimum))


def _q5_0(blocks: Tensor) -> Parts:
    scale, high, low = blocks.split([2, 4, 16], dim=1)
    return _five_bits(high, low), _half(scale), None


def _q5_1(blocks: Tensor) -> Parts:
    scale, minimum, high, low = blocks.split([2, 2, 4, 16], dim=1)
    return _with_minimums(_five_bits(high, low), _half(scale), _half(minimum))


def _q8_0(blocks: Tensor) -> Parts:
    scale, signed = blocks.split([2, 32], dim=1)
    return signed ^ 128, _half(scale), None


def _q2_k(blocks: Tensor) -> Parts:
    factors, codes, scale, offset = blocks.split([16, 64, 2, 2], dim=1)
    return _with_minimums(byte_fields(codes, 2, run=32), _half(scale) * (factors & 15), -_half(offset) * (factors >> 4))


def _q3_k(blocks: Tensor) -> Parts:
    high, low, low_factors, high_factors, scale = blocks.split([32, 64, 8, 4, 2], dim=1)
    codes = byte_fields(low, 2, run=32) | byte_fields(high, 1, run=32) << 2
    factors = byte_fields(low_factors, 4, run=8) | byte_fields(high_factors, 2, run=4) << 4
    return codes, _half(scale) * (factors.float() - 32), None


def _with_k_grid(codes: Tensor, grid: Tensor) -> Parts:
    """Q4_K and Q5_K begin with a scale and an offset, and a 6-bit factor of each for every group."""
    scale, offset, factors = grid.split([2, 2, 12], dim=1)
    # Two words have the first 4 factors of each kind, and the top bits of the others, whose rest is in the third.
    *firsts, nibbles = factors.contiguous().view(torch.int32).T.contiguous()
    of_scale, of_offset = (
        torch.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], dim=1).view(torch.uint8)
        for first, low in zip(firsts, (nibbles, nibbles >> 4))
    )
    return _with_minimums(codes, _half(scale) * of_scale, -_half(offset) * of_offset)


def _q4_k(blocks: Tensor) -> Parts:
    grid, codes = blocks.split([16, 128], dim=1)
    return _with_k_grid(byte_fields(codes, 4, run=32), grid)


def _q5_k(blocks: Tensor) -> Parts:
    grid, high, low = blocks.split([16, 32, 128], dim=1)
    return _with_k_grid(byte_fields(low, 4, run=32) | byte_fields(high, 1, run=32) << 4, grid)


def _q6_k(blocks: Tensor) -> Parts:
    low, high, factors, scale = blocks.split([128, 64, 16, 2], dim=1)
    codes = byte_fields(low, 4, run=64) | byte_fields(high, 2, run=32) << 4
    return codes, _half(scale) * factors.view(torch.int8), None


def _iq4_levels(fields: Tensor) -> Tensor:
    return look_up([128 + level for level in IQ4_NL.kvalues], byte_fields(fields, 4, run=16))


def _iq4_nl(blocks: Tensor) -> Parts:
    scale, fields = blocks.split([2, 16], dim=1)
    return _iq4_levels(fields), _half(scale), None


def _iq4_xs(blocks: Tensor) -> Parts:
    scale, high_factors, low_factors, fields = blocks.split([2, 2, 4, 128], dim=1)
    factors = byte_fields(low_factors, 4) | byte_fields(high_factors, 2) << 4
    return _iq4_levels(fields), _half(scale) * (factors.float() - 32), None


def _mxfp4(blocks: Tensor) -> Parts:
    exponent, fields = blocks.split([1, 16], dim=1)
    return mxfp4_codes(byte_fields(fields, 4, run=16), exponent)[1:]


def _rounded_again(kind: Type, bits: int, blocks: Tensor) -> Parts:
    return rounded(torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)), bits)[1:]


def _format(bits: int, group_size: int = BLOCK, zero_point: bool = False) -> QuantFormat:
    return QuantFormat(0, 0, bits, group_size, zero_point)


# These go through floats. Ternary ones stay exact, and the others get enough bits to add little to their own error.
_BITS_THROUGH_FLOATS = {
    Type.TQ1_0: 2,
    Type.TQ2_0: 2,
    Type.IQ1_S: 6,
    Type.IQ1_M: 7,
    Type.IQ2_XXS: 6,
    Type.IQ2_XS: 6,
    Type.IQ2_S: 6,
    Type.IQ3_XXS: 7,
    Type.IQ3_S: 7,
}

BLOCK_TYPES = {
    Type.Q4_0: BlockType(_format(4), _q4_0),
    Type.Q4_1: BlockType(_format(4, zero_point=True), _q4_1),
    Type.Q5_0: BlockType(_format(5), _q5_0),
    Type.Q5_1: BlockType(_format(5, zero_point=True), _q5_1),
    Type.Q8_0: BlockType(_format(8), _q8_0),
    Type.Q2_K: BlockType(_format(2, HALF_BLOCK, zero_point=True), _q2_k),
    Type.Q3_K: BlockType(_format(3, HALF_BLOCK), _q3_k),
    Type.Q4_K: BlockType(_format(4, zero_point=True), _q4_k),
    Type.Q5_K: BlockType(_format(5, zero_point=True), _q5_k),
    Type.Q6_K: BlockType(_format(6, HALF_BLOCK), _q6_k),
    Type.IQ4_NL: BlockType(_format(8), _iq4_nl),
    Type.IQ4_XS: BlockType(_format(8), _iq4_xs),
    Type.MXFP4: BlockType(MXFP4_FORMAT, _mxfp4),
} | {kind: BlockType(_format(bits), partial(_rounded_again, kind, bits)) for kind, bits in _BITS_THROUGH_FLOATS.items()}
