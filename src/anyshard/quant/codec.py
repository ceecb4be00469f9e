"""Converts float weights to codes and scales, and back."""

import math

import torch
from torch import Tensor

from anyshard._buffers import check_storage
from anyshard._kernels import kernel_set
from anyshard.quant.format import PANEL, PackedWeight, QuantFormat, native_format
from anyshard.quant.packing import to_panels, unpack

# Weights are converted this many at a time, so that the float copy stays in cache.
_WEIGHTS_AT_A_TIME = 1 << 19


def encode(weight: Tensor, out: PackedWeight) -> None:
    """Quantizes a weight of shape (n, k) into `out`, which is on the CPU."""
    check_storage(weight)
    quant_format, codes, scales = out.format, out.codes, out.scales.view(torch.float16)
    if quant_format.k:
        step = max(1, _WEIGHTS_AT_A_TIME // (PANEL * quant_format.k))
        for first in range(0, len(codes), step):
            rows = weight.detach()[first * PANEL : (first + step) * PANEL].cpu()
            panels = slice(first, first + step)
            _encode_rows(rows, quant_format.sized(len(rows), quant_format.k), codes[panels], scales[panels])


def _encode_rows(rows: Tensor, quant_format: QuantFormat, codes: Tensor, scales: Tensor) -> None:
    """Fills `codes` and `scales`."""
    panels = to_panels(rows, torch.float32)
    largest = max(abs(float(end)) for end in panels.aminmax())
    if not math.isfinite(largest):
        raise ValueError("cannot quantize a weight that holds NaN or infinity")
    fitted = torch.empty_like(scales, dtype=torch.float32)
    kernel_set().fit(native_format(quant_format), panels, fitted, codes)
    # The codes must suit the scales as they are stored, in float16.
    scales.copy_(fitted)
    fitted.copy_(scales)
    if not fitted.sum().isfinite():
        raise ValueError(f"a weight of {largest:.3g} is too large for fp16 scales at {quant_format.bits} bits")
    kernel_set().encode(native_format(quant_format), panels, fitted, codes)


def decode(words: Tensor, scales: Tensor, quant_format: QuantFormat) -> Tensor:
    """The float32 values of some channels, from their rows of words and scales."""
    grid = scales.view(torch.float16).float()
    if quant_format.group_blocks > 1:
        grid = grid[:, torch.arange(quant_format.blocks, device=grid.device) // quant_format.group_blocks]
    zero = grid[..., 1:] if quant_format.zero_point else quant_format.shared_zero
    values = unpack(words).float().sub_(zero).mul_(grid[..., :1])
    return values.flatten(1)[:, quant_format.lead : quant_format.lead + quant_format.k]
