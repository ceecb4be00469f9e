"""The input's gradient. It decodes some columns of the weight at a time, and leaves the product to torch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from anyshard.quant.format import PackedWeight
from anyshard.quant.gpu.forms import format_arguments
from anyshard.quant.gpu.launching import readable
from anyshard.quant.gpu.rotation import rotate, widened
from anyshard.quant.gpu.unpacking import BLOCK, BLOCKS, COLUMNS, in_channel_order, in_column_order, load_tile, panels_at

_CHANNELS = 64
_SLAB_WEIGHTS = 1 << 25


@triton.jit(do_not_specialize=["first_block"])
def decode_tiles(
    codes: tl.tensor, scales: tl.tensor, column_scales: tl.tensor, out: tl.tensor, first_block: tl.tensor,
    width: tl.tensor, n: tl.tensor, blocks: tl.tensor, FORM: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    first_channel, block = tl.program_id(0) * CHANNELS, tl.program_id(1) * BLOCKS
    codes, scales = panels_at(codes, scales, 0, first_channel, n, blocks, FORM, CHANNELS)
    values = load_tile(codes, scales, first_block + block, blocks, FORM, tl.float32)
    values = in_channel_order(in_column_order(values, FORM.run))
    column = block * BLOCK + tl.arange(0, COLUMNS)
    if column_scales is not None:
        values = rotate(values, FORM.is_wide, tl.float32, "tf32x3" if out.dtype.element_ty == tl.float32 else "tf32")
        values *= widened(tl.load(column_scales + first_block * BLOCK + column, column < width, 0))[None, :]
    channel = first_channel + tl.arange(0, CHANNELS)[:, None]
    tl.store(out + channel.to(tl.int64) * width + column[None, :], values, (channel < n) & (column < width)[None, :])


def times_weight(grad: Tensor, weight: PackedWeight) -> Tensor:
    """`grad` times the weight, whose columns are still in the stored order, with their padding. Neither is empty."""
    quant_format, rows = weight.format, grad.reshape(-1, weight.format.n)
    tensors = [readable(each) for each in (weight.codes, weight.scales, weight.column_scales)]
    out = rows.new_empty(len(rows), quant_format.blocks * BLOCK.value)
    slab_blocks = max(1, _SLAB_WEIGHTS // (quant_format.n * COLUMNS.value)) * BLOCKS.value
    for index, part in enumerate(out.split(slab_blocks * BLOCK.value, 1)):
        width = part.shape[1]
        slab = rows.new_empty(quant_format.n, width)
        with torch.cuda.device_of(slab):
            decode_tiles[triton.cdiv(quant_format.n, _CHANNELS), triton.cdiv(width, COLUMNS.value)](
                *tensors, slab, index * slab_blocks, width, **format_arguments(quant_format), CHANNELS=_CHANNELS
            )
        torch.mm(rows, slab, out=part)
    return out.view(*grad.shape[:-1], -1)
