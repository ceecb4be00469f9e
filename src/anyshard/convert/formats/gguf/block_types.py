"""Turns the blocks of each GGUF type into codes and scales."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gguf
import torch
from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from anyshard.convert.formats.foreign.bit_fields import byte_fields
from anyshard.convert.formats.foreign.codes import Codes, rounded
from anyshard.convert.formats.foreign.mxfp4 import MXFP4_FORMAT, mxfp4_codes
from anyshard.quant import BLOCK, QuantFormat, is_finite

FLOAT_TYPES = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16, Type.F64: torch.float64}

# The codes, the scales, and any zero points and factors of (blocks, bytes) data, with a row for each block.
Parts = tuple[Tensor | None, ...]


class BlockType(NamedTuple):
    format: QuantFormat  # that in which anyshard holds it
    parts: Callable[[Tensor], Parts]


def codes_of(kind: Type, data: Tensor) -> Codes:
    """Takes the bytes of some rows."""
    quant_format, parts = BLOCK_TYPES[kind]
    found = parts(data.view(-1, GGML_QUANT_SIZES[kind][1]))
    by_row: list[Any] = [each if each is None else each.reshape(len(data), -1) for each in found]
    return Codes(quant_format, *by_row)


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
    return byte_fields(codes, 2, run=32), _half(scale), _half(offset), factors


def _q3_k(blocks: Tensor) -> Parts:
    high, low, low_factors, high_factors, scale = blocks.split([32, 64, 8, 4, 2], dim=1)
    codes = byte_fields(low, 2, run=32) | byte_fields(high, 1, run=32) << 2
    factors = byte_fields(low_factors, 4, run=8) | byte_fields(high_factors, 2, run=4) << 4
    return codes, _half(scale), None, factors - 32


def _with_k_grid(codes: Tensor, grid: Tensor) -> Parts:
    """Q4_K and Q5_K begin with a scale and an offset, and a 6-bit factor of each for every group."""
    scale, offset, factors = grid.split([2, 2, 12], dim=1)
    # Two words have the first 4 factors of each kind, and the top bits of the others, whose rest is in the third.
    *firsts, nibbles = factors.contiguous().view(torch.int32).T.contiguous()
    of_scale, of_offset = (
        torch.stack([first & 0x3F3F3F3F, low & 0x0F0F0F0F | first >> 2 & 0x30303030], dim=1).view(torch.uint8)
        for first, low in zip(firsts, (nibbles, nibbles >> 4))
    )
    return codes, _half(scale), _half(offset), torch.stack([of_scale, of_offset], dim=-1)


def _q4_k(blocks: Tensor) -> Parts:
    grid, codes = blocks.split([16, 128], dim=1)
    return _with_k_grid(byte_fields(codes, 4, run=32), grid)


def _q5_k(blocks: Tensor) -> Parts:
    grid, high, low = blocks.split([16, 32, 128], dim=1)
    return _with_k_grid(byte_fields(low, 4, run=32) | byte_fields(high, 1, run=32) << 4, grid)


def _q6_k(blocks: Tensor) -> Parts:
    low, high, factors, scale = blocks.split([128, 64, 16, 2], dim=1)
    codes = byte_fields(low, 4, run=64) | byte_fields(high, 2, run=32) << 4
    return codes, _half(scale), None, factors


def _iq4_xs(blocks: Tensor) -> Parts:
    scale, high_factors, low_factors, fields = blocks.split([2, 2, 4, 128], dim=1)
    factors = byte_fields(low_factors, 4) | byte_fields(high_factors, 2) << 4
    return byte_fields(fields, 4, run=16), _half(scale), None, factors - 32


def _mxfp4(blocks: Tensor) -> Parts:
    exponent, fields = blocks.split([1, 16], dim=1)
    return mxfp4_codes(byte_fields(fields, 4, run=16), exponent)[1:]


def _ternary(kind: Type, blocks: Tensor) -> Parts:
    return rounded(torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)), 2)[1:]


def _plain(bits: int, parts: Callable[[Tensor], Parts], zero_point: bool = False) -> BlockType:
    return BlockType(QuantFormat(0, 0, bits, BLOCK, zero_point), parts)


def _in_scheme(name: str, parts: Callable[[Tensor], Parts]) -> BlockType:
    return BlockType(QuantFormat.of_scheme(name), parts)


def _of_lattice(kind: Type, name: str, grid: Callable[[Tensor], tuple[Tensor, Tensor]]) -> BlockType:
    """The gguf package knows these types' codebooks. Its values, over their scales, are the scheme's levels.

    `grid` gives each block's scale, and an `n` for each span, whose factor is `2 * n + 1`.
    """
    quant_format = QuantFormat.of_scheme(name)
    code_of = torch.zeros(2**quant_format.level_bits, dtype=torch.uint8, device="cpu")
    code_of[list(quant_format.table)] = torch.arange(len(quant_format.table), dtype=torch.uint8, device="cpu")

    def parts(blocks: Tensor) -> Parts:
        scale, halves = grid(blocks)
        factors = (2 * halves + 1).byte()
        values = torch.from_numpy(gguf.dequantize(blocks.numpy(), kind)).unflatten(1, (factors.shape[1], -1))
        levels = values.div_((scale * factors)[..., None]).nan_to_num_(0).add_(quant_format.shared_zero).round_()
        return code_of[levels.int()], scale, None, factors

    return BlockType(quant_format, parts)


def _iq1_s_grid(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return _half(blocks[:, :2]) / 8, blocks[:, 35::2] >> 4 & 7


def _iq1_m_grid(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Each of its last 4 words has 4 fields of 3 bits, and then 4 bits of the scale."""
    words = blocks[:, 48:].contiguous().view(torch.int16).int()
    scale = ((words >> 12 & 15) << torch.arange(0, 16, 4)).sum(1, keepdim=True).short()
    return _half(scale) / 8, (words[..., None] >> torch.arange(0, 12, 3) & 7).flatten(1)


def _iq2_xxs_grid(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return _half(blocks[:, :2]) / 8, blocks[:, 9::8] >> 4


def _iq2_grid(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return _half(blocks[:, :2]) / 8, byte_fields(blocks[:, -8:], 4)


def _iq3_xxs_grid(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return _half(blocks[:, :2]) / 2, blocks[:, 69::4] >> 4


def _iq3_s_grid(blocks: Tensor) -> tuple[Tensor, Tensor]:
    return _half(blocks[:, :2]), byte_fields(blocks[:, -4:], 4)


BLOCK_TYPES = {
    Type.Q4_0: _plain(4, _q4_0),
    Type.Q4_1: _plain(4, _q4_1, zero_point=True),
    Type.Q5_0: _plain(5, _q5_0),
    Type.Q5_1: _plain(5, _q5_1, zero_point=True),
    Type.Q8_0: _plain(8, _q8_0),
    Type.TQ1_0: _plain(2, partial(_ternary, Type.TQ1_0)),
    Type.TQ2_0: _plain(2, partial(_ternary, Type.TQ2_0)),
    Type.Q2_K: _in_scheme("q2_k", _q2_k),
    Type.Q3_K: _in_scheme("q3_k", _q3_k),
    Type.Q4_K: _in_scheme("q4_k", _q4_k),
    Type.Q5_K: _in_scheme("q5_k", _q5_k),
    Type.Q6_K: _in_scheme("q6_k", _q6_k),
    Type.IQ1_S: _of_lattice(Type.IQ1_S, "iq1_s", _iq1_s_grid),
    Type.IQ1_M: _of_lattice(Type.IQ1_M, "iq1_m", _iq1_m_grid),
    Type.IQ2_XXS: _of_lattice(Type.IQ2_XXS, "iq2_xxs", _iq2_xxs_grid),
    Type.IQ2_XS: _of_lattice(Type.IQ2_XS, "iq2_xs", _iq2_grid),
    Type.IQ2_S: _of_lattice(Type.IQ2_S, "iq2_xs", _iq2_grid),
    Type.IQ3_XXS: _of_lattice(Type.IQ3_XXS, "iq3_xxs", _iq3_xxs_grid),
    Type.IQ3_S: _of_lattice(Type.IQ3_S, "iq3_s", _iq3_s_grid),
    Type.IQ4_NL: _in_scheme("iq4_nl", _q4_0),
    Type.IQ4_XS: _in_scheme("iq4_xs", _iq4_xs),
    Type.MXFP4: BlockType(MXFP4_FORMAT, _mxfp4),
}
