"""The input's gradient. It decodes some columns of the weight at a time, and leaves the product to torch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.quant.format import PackedWeight
from anyshard.quant.gpu.activations import hadamard_entry, widened
from anyshard.quant.gpu.launching import readable
from anyshard.quant.gpu.unpacking import BLOCK, column_at, format_arguments, load_tile

_CHANNELS, _BLOCKS = 64, 4
_SLAB_WEIGHTS = 1 << 25


@triton.jit(do_not_specialize=["first_block"])
def decode_tiles(
    codes: tl.tensor, scales: tl.tensor, column_scales: tl.tensor, out: tl.tensor, first_block: tl.tensor,
    width: tl.tensor, n: tl.tensor, blocks: tl.tensor, group_blocks: tl.tensor,
    BITS: tl.constexpr, ZERO: tl.constexpr, HALF_GROUPS: tl.constexpr, CHANNELS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    first_channel, block = tl.program_id(0) * CHANNELS, tl.program_id(1) * BLOCKS
    values = load_tile(
        codes, scales, 0, first_channel, first_block + block, n, blocks, group_blocks,
        BITS, ZERO, HALF_GROUPS, CHANNELS, BLOCKS, tl.float32,
    )  # fmt: skip
    column = block * BLOCK + tl.arange(0, BLOCKS * BLOCK)
    if column_scales is not None:
        place = tl.arange(0, BLOCK)
        hadamard = hadamard_entry(column_at(place)[:, None], place[None, :]).to(tl.float32)
        precision: tl.constexpr = "tf32x3" if out.dtype.element_ty == tl.float32 else "tf32"
        values = tl.dot(values.reshape(CHANNELS * BLOCKS, BLOCK), hadamard, input_precision=precision)
        factors = widened(tl.load(column_scales + first_block * BLOCK + column, column < width, 0))
        values = values.reshape(CHANNELS, BLOCKS * BLOCK) * factors[None, :]
    else:  # undoes `column_at`
        values = values.reshape(CHANNELS, 2 * BLOCKS, 2, 8).permute(0, 1, 3, 2).reshape(CHANNELS, BLOCKS * BLOCK)
    channel = first_channel + tl.arange(0, CHANNELS)[:, None]
    tl.store(out + channel.to(tl.int64) * width + column[None, :], values, (channel < n) & (column < width)[None, :])


def times_weight(grad: Tensor, weight: PackedWeight) -> Tensor:
    """`grad` times the weight, whose columns are still in the stored order, with their padding. Neither is empty."""
    quant_format, rows = weight.format, grad.reshape(-1, weight.format.n)
    tensors = [readable(each) for each in (weight.codes, weight.scales, weight.column_scales)]
    out = rows.new_empty(len(rows), quant_format.blocks * BLOCK.value)
    slab_blocks = max(1, _SLAB_WEIGHTS // (quant_format.n * _BLOCKS * BLOCK.value)) * _BLOCKS
    for index, part in enumerate(out.split(slab_blocks * BLOCK.value, 1)):
        width = part.shape[1]
        slab = rows.new_empty(quant_format.n, width)
        with torch.cuda.device_of(slab):
            decode_tiles[triton.cdiv(quant_format.n, _CHANNELS), triton.cdiv(width, _BLOCKS * BLOCK.value)](
                *tensors, slab, index * slab_blocks, width, **format_arguments(quant_format),
                CHANNELS=_CHANNELS, BLOCKS=_BLOCKS,
            )  # fmt: skip
        torch.mm(rows, slab, out=part)
    return out.view(*grad.shape[:-1], -1)
