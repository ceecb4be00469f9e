"""Converts between one code for each weight and the packed form, whichever method chose the codes."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from anyshard._kernels import kernel_set
from anyshard.quant.format import PackedWeight, is_finite
from anyshard.spec.quant_format import BLOCK, LONG_BITS, PANEL, QuantFormat, native_format

# A 32-bit word holds a field of 4 consecutive columns, which are called a quad.
_QUAD = 4
_QUADS = BLOCK // _QUAD
_PART_BITS = LONG_BITS // 2  # a long code is stored as its low bits, and then its high bits


def pack(
    codes: Tensor,
    scales: Tensor,
    zero_points: Tensor | None = None,
    *,
    bits: int,
    group_size: int | None,
    scheme: str | None = None,
    factors: Tensor | None = None,
) -> PackedWeight:
    """Packs the weight `scale * (code - zero point)`.

    `codes` are integers from 0 to `2 ** bits - 1`, of shape (channels, columns). `scales` and `zero_points` have
    the shape (channels, groups), and are rounded to float16. Without zero points, the format's `shared_zero` counts.
    A scheme whose scales have two levels needs `factors` too: the bytes of each channel's, in their stored order.
    """
    if codes.ndim != 2 or codes.is_floating_point() or codes.is_complex():
        raise TypeError(f"codes must be a matrix of integers, not {codes.dtype} of shape {tuple(codes.shape)}")
    n, k = codes.shape
    quant_format = QuantFormat(n, k, bits, group_size, zero_points is not None, scheme=scheme)
    low, high = map(int, codes.aminmax()) if codes.numel() else (0, 0)
    if low < 0 or high >= 2**bits:
        raise ValueError(f"{bits}-bit codes go from 0 to {2**bits - 1}, and these from {low} to {high}")
    shape = (n, math.ceil(k / quant_format.group_width))
    grids = {"scales": scales} if zero_points is None else {"scales": scales, "zero points": zero_points}
    grid = scales.new_zeros(n, quant_format.groups, len(grids), dtype=torch.float16)
    for index, (name, values) in enumerate(grids.items()):
        if values.shape != shape:
            raise ValueError(f"the {name} must have the shape {shape}, not {tuple(values.shape)}")
        if not is_finite(halves := values.detach().half()):
            raise ValueError(f"the {name} hold NaN, infinity, or a value too large for float16")
        grid[:, : shape[1], index] = halves  # a last half block may have no columns
    fields = grid.view(torch.int16)
    if factors is not None:
        fields = torch.cat([fields, factors.contiguous().view(torch.int16).unflatten(1, (shape[1], -1))], -1)
    return PackedWeight(quant_format, _to_words(codes, quant_format), to_panels(fields))


def _planes(bits: int) -> Iterator[tuple[int, int]]:
    """The width of each bit plane of a code, and the number of the code's bits below it."""
    below = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            yield width, below
            below += width


def _to_words(codes: Tensor, quant_format: QuantFormat) -> Tensor:
    if quant_format.bits == LONG_BITS:
        parts = codes & (2**_PART_BITS - 1), codes >> _PART_BITS
        return torch.cat([_to_words(part, replace(quant_format, bits=_PART_BITS)) for part in parts], dim=2)
    padded = codes.to(torch.uint8)
    if (spare := quant_format.blocks * BLOCK - quant_format.k) or padded.storage_offset() % _QUAD:
        padded = functional.pad(padded, (0, spare))
    quads = padded.contiguous().view(-1, _QUAD).view(torch.int32)
    words = codes.new_empty(quant_format.codes_shape, dtype=torch.int32)
    kernel_set().pack(native_format(quant_format), quads, words)
    return words


def unpack(words: Tensor) -> Tensor:
    """Turns (channels, blocks, bits) words into (channels, blocks, 32) codes, of dtype uint8 unless they are long."""
    channels, blocks, bits = words.shape
    if bits == LONG_BITS:
        low, high = (unpack(part).short() for part in words.split(_PART_BITS, dim=-1))
        return low | high << _PART_BITS
    quads = words.new_zeros(channels, blocks, _QUADS)
    for width, below in _planes(bits):
        plane = words[..., below : below + width]
        if width < 8:
            mask = (2**width - 1) * 0x01010101  # the low bits of each byte
            plane = torch.cat([plane >> shift for shift in range(0, 8, width)], -1) & mask
        quads |= plane << below
    return quads.view(torch.uint8)


def to_rows(panels: Tensor, n: int) -> Tensor:
    """Turns (panels, ..., 16) into (n, ...), with one row for each channel."""
    return panels.movedim(-1, 1).flatten(0, 1)[:n].contiguous()


def to_panels(rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """Turns (channels, ...) into (panels, ..., 16). Zeros fill the last panel."""
    if spare := -len(rows) % PANEL:
        rows = torch.cat([rows, rows.new_zeros(spare, *rows.shape[1:])])
    panels = rows.unflatten(0, (len(rows) // PANEL, PANEL)).movedim(1, -1)
    return rows.new_empty(panels.shape, dtype=dtype).copy_(panels)
