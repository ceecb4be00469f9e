"""Float weights to codes and scales, and back."""

import torch
from torch import Tensor

from anyshard.quant.engine import engine
from anyshard.quant.format import BLOCK, PANEL, QuantFormat, to_panels

# Weights are converted this many at a time, so that the float copy stays in cache.
_CHUNK = 1 << 19


def encode(weight: Tensor, quant_format: QuantFormat) -> tuple[Tensor, Tensor]:
    """The packed codes and scales, on the CPU, of a weight of shape (n, k)."""
    codes = torch.empty(quant_format.codes_shape, dtype=torch.int32, device="cpu")
    scales = torch.empty(quant_format.scales_shape, dtype=torch.float16, device="cpu")
    step = max(1, _CHUNK // (PANEL * max(1, quant_format.k)))
    for first in range(0, len(codes) if quant_format.k else 0, step):
        rows = weight.detach()[first * PANEL : (first + step) * PANEL].cpu()
        panels = to_panels(rows, torch.float32)
        largest = max(abs(float(end)) for end in panels.aminmax())
        if not largest < float("inf"):
            raise ValueError("cannot quantize a weight that holds NaN or infinity")
        rounded = scales[first : first + step]
        fitted = torch.empty_like(rounded, dtype=torch.float32)
        job = (len(rows), quant_format.k, quant_format.bits, quant_format.group_blocks, quant_format.zero_point)
        buffers = (panels.data_ptr(), fitted.data_ptr(), codes[first].data_ptr())
        engine().fit(*job, *buffers)
        fitted.copy_(rounded.copy_(fitted))
        if not fitted.sum().isfinite():
            raise ValueError(f"a weight of {largest:.3g} is too large for fp16 scales at {quant_format.bits} bits")
        engine().encode(*job, *buffers)
    return codes, scales.view(torch.int16)


def unpack(words: Tensor) -> Tensor:
    """One uint8 for each code: (rows, blocks, bits) words to (rows, blocks, 32)."""
    rows, blocks, bits = words.shape
    quads = words.new_zeros(rows, blocks, BLOCK // 4)
    below = 0
    for width in (8, 4, 2, 1):
        if bits & width:
            plane = words[..., below : below + width]
            if width < 8:
                mask = ((1 << width) - 1) * 0x01010101
                plane = torch.cat([plane >> shift for shift in range(0, 8, width)], -1) & mask
            quads |= plane << below
            below += width
    return quads.view(torch.uint8)


def decode(words: Tensor, scales: Tensor, quant_format: QuantFormat) -> Tensor:
    """The float32 values of some channels, from their rows of words and scales."""
    grid = scales.view(torch.float16).float()
    if quant_format.group_blocks > 1:
        grid = grid[:, torch.arange(quant_format.blocks, device=grid.device) // quant_format.group_blocks]
    zero = (
        grid[..., 1:] if quant_format.zero_point else (0.5 if quant_format.bits == 1 else 2 ** (quant_format.bits - 1))
    )
    values = unpack(words).float().sub_(zero).mul_(grid[..., :1])
    return values.flatten(1)[:, quant_format.lead : quant_format.lead + quant_format.k]
