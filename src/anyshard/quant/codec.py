"""Converts float weights to codes and scales, and back."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from anyshard._buffers import check_storage
from anyshard._kernels import kernel_set
from anyshard.quant.format import PackedWeight
from anyshard.quant.packing import to_panels, unpack
from anyshard.quant.rotation import as_floats, hadamard
from anyshard.spec.quant_format import BLOCK, HALF_BLOCK, PANEL, QuantFormat, native_format

# Weights are converted this many at a time, so that the float copy stays in cache.
_WEIGHTS_AT_A_TIME = 1 << 19


def encode(weight: Tensor, out: PackedWeight) -> None:
    """Quantizes a weight of shape (n, k) into `out`, which is on the CPU and has its column scales already."""
    check_storage(weight)
    quant_format, codes, scales = out.format, out.codes, out.scales
    if quant_format.k:
        step = max(1, _WEIGHTS_AT_A_TIME // (PANEL * quant_format.k))
        for first in range(0, len(codes), step):
            rows = weight.detach()[first * PANEL : (first + step) * PANEL].cpu()
            panels, rows_format = slice(first, first + step), quant_format.sized(len(rows), quant_format.k)
            _encode_rows(rows, PackedWeight(rows_format, codes[panels], scales[panels], out.column_scales))


def merged_format(quant_format: QuantFormat) -> QuantFormat:
    """That of a quantized weight once a change has been added to it.

    An adapter's changes are smaller than the steps of a few bits, so rounding to those again would lose most of them.
    """
    return replace(quant_format, bits=8, group_size=BLOCK, zero_point=False, permuted=False)


def requantize(weight: PackedWeight, values: Tensor) -> PackedWeight:
    """New values for a weight, in its `merged_format` and with its column scales."""
    target = merged_format(weight.format)
    column_scales = None if weight.column_scales is None else weight.column_scales.cpu()
    with_lead = PackedWeight.empty(replace(target, k=target.lead + target.k, lead=0))
    encode(functional.pad(values, (target.lead, 0)), with_lead._replace(column_scales=column_scales))
    codes, scales = (each.to(weight.codes.device) for each in (with_lead.codes, with_lead.scales))
    return PackedWeight(target, codes, scales, weight.column_scales)


def _encode_rows(rows: Tensor, out: PackedWeight) -> None:
    panels, quant_format = to_stored_panels(rows, out.format, out.column_scales)
    scales = out.scales.view(torch.float16)
    fitted = torch.empty_like(scales, dtype=torch.float32)
    kernel_set().fit(native_format(quant_format), panels, fitted, out.codes)
    # The codes must suit the scales as they are stored, in float16.
    scales.copy_(fitted)
    fitted.copy_(scales)
    if not fitted.sum().isfinite():
        largest = float(rows.abs().max())
        raise ValueError(f"a weight of {largest:.3g} is too large for fp16 scales at {quant_format.bits} bits")
    kernel_set().encode(native_format(quant_format), panels, fitted, out.codes)


def to_stored_panels(
    rows: Tensor, quant_format: QuantFormat, column_scales: Tensor | None
) -> tuple[Tensor, QuantFormat]:
    """The float32 values that the codes should stand for, as (panels, columns, 16), and the format of those."""
    if column_scales is not None and (spare := -quant_format.k % BLOCK):  # rotating fills the last block
        rows, quant_format = functional.pad(rows, (0, spare)), quant_format.sized(len(rows), quant_format.k + spare)
    panels = to_panels(rows, torch.float32)
    if not all(math.isfinite(end) for end in panels.aminmax()):
        raise ValueError("cannot quantize a weight that holds NaN or infinity")
    if column_scales is not None:
        kernel_set().rotate(native_format(quant_format), panels, column_scales)
    return panels, quant_format


def stored_values(words: Tensor, scales: Tensor, quant_format: QuantFormat) -> Tensor:
    """`scale * (code - zero point)` for some channels' rows of words and scales, as (channels, blocks, 32)."""
    grid, codes = scales.view(torch.float16).float(), unpack(words).float()
    if quant_format.group_blocks > 1:
        grid = grid[:, torch.arange(quant_format.blocks, device=grid.device) // quant_format.group_blocks]
    by_group = codes.view(*grid.shape[:2], HALF_BLOCK) if quant_format.group_size == HALF_BLOCK else codes
    zero = grid[..., 1:] if quant_format.zero_point else quant_format.shared_zero
    return by_group.sub_(zero).mul_(grid[..., :1]).view(codes.shape)


def to_columns(blocks: Tensor, weight: PackedWeight, rotate: Callable[[Tensor], Tensor] = hadamard) -> Tensor:
    """Turns (..., blocks, 32) stored values into (..., k) values of the weight's own columns."""
    if weight.column_scales is not None:
        blocks = rotate(blocks) * as_floats(weight.column_scales)
    columns = blocks.flatten(-2).narrow(-1, weight.format.lead, weight.format.k)
    return columns if weight.column_order is None else columns[..., weight.column_order.argsort()]


def to_stored_inputs(x: Tensor, quant_format: QuantFormat, column_scales: Tensor | None) -> Tensor:
    """Turns (..., k) inputs, in the stored order, into the (..., blocks, 32) floats that meet the stored values."""
    spare = quant_format.blocks * BLOCK - quant_format.lead - quant_format.k
    blocks = functional.pad(x.float(), (quant_format.lead, spare)).unflatten(-1, (quant_format.blocks, BLOCK))
    return blocks if column_scales is None else hadamard(blocks * as_floats(column_scales))
