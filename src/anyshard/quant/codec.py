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
from anyshard.quant.rotation import as_floats, by_rotation, hadamard
from anyshard.spec.quant_format import BLOCK, PANEL, QuantFormat, native_format
from anyshard.spec.schemes import TRELLIS, UNIFORM

# Weights are converted this many at a time, so that the float copy stays in cache.
_WEIGHTS_AT_A_TIME = 1 << 19
# As for `is_bounded` in csrc/kernels/matmul/format.h.
_BOUNDED_LEVEL_BITS, _BOUNDED_COLUMNS, _BOUNDED_CODE = 6, 64, 96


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
    if quant_format.is_wide:
        return replace(quant_format, bits=8, scheme=UNIFORM)
    return replace(quant_format, bits=8, group_size=BLOCK, zero_point=False, permuted=False, scheme=None)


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
    if quant_format.scheme != TRELLIS:  # whose codes came with its scales
        kernel_set().encode(native_format(quant_format), panels, fitted, out.codes)


def to_stored_panels(
    rows: Tensor, quant_format: QuantFormat, column_scales: Tensor | None
) -> tuple[Tensor, QuantFormat]:
    """The float32 values that the codes should stand for, as (panels, columns, 16), and the format of those."""
    if column_scales is not None and (spare := column_scales.numel() - quant_format.k):  # rotating fills the padding
        rows, quant_format = functional.pad(rows, (0, spare)), quant_format.sized(len(rows), quant_format.k + spare)
    panels = to_panels(rows, torch.float32)
    if not all(math.isfinite(end) for end in panels.aminmax()):
        raise ValueError("cannot quantize a weight that holds NaN or infinity")
    if column_scales is not None:
        kernel_set().rotate(native_format(quant_format), panels, column_scales)
    return panels, quant_format


def stored_values(words: Tensor, scales: Tensor, quant_format: QuantFormat) -> Tensor:
    """The values of some channels' rows of words and scales, before any rotation, as (channels, blocks, 32)."""
    levels, span = _levels(unpack(words), quant_format).float(), min(BLOCK, quant_format.span)
    by_span = levels.view(len(levels), quant_format.blocks * BLOCK // span, span)
    grid = scales[..., : quant_format.float_fields].view(torch.float16).float()
    if quant_format.has_factors:
        grid = (grid[:, :, None] * _factors(scales, quant_format)).flatten(1, 2)[:, : by_span.shape[1]]
    elif quant_format.group_blocks > 1:
        grid = grid[:, torch.arange(quant_format.blocks, device=grid.device) // quant_format.group_blocks]
    if quant_format.has_factors and quant_format.zero_point:
        return by_span.mul_(grid[..., :1]).sub_(grid[..., 1:]).view(levels.shape)
    zero = grid[..., 1:] if quant_format.zero_point else quant_format.shared_zero
    return by_span.sub_(zero).mul_(grid[..., :1]).view(levels.shape)


def _factors(scales: Tensor, quant_format: QuantFormat) -> Tensor:
    """Those of each group's floats in each of its spans, as (channels, groups, spans, floats)."""
    fields = scales[..., quant_format.float_fields :].contiguous()
    factors = fields.view(torch.uint8 if quant_format.zero_point else torch.int8)
    if quant_format.factor_bits == 4:
        return torch.stack([factors & 15, factors >> 4], -1)
    return factors.unflatten(-1, (-1, quant_format.float_fields))


def _levels(codes: Tensor, quant_format: QuantFormat) -> Tensor:
    if not quant_format.table:
        return codes
    table = torch.tensor(quant_format.table, dtype=torch.uint8, device=codes.device)

    def along_trellis(group: Tensor) -> Tensor:
        sequence = functional.pad(to_sequence(group), (2, 0))
        entries = sequence[..., 2:] ^ (sequence[..., :-2] & 15)
        return from_sequence(table[entries.int()] ^ (sequence[..., 1:-1] & 1) * (2**quant_format.level_bits - 1))

    return by_rotation(along_trellis, codes, quant_format) if quant_format.scheme == TRELLIS else table[codes.int()]


def to_sequence(group: Tensor) -> Tensor:
    """Puts a group's columns in the order of a trellis: the first of each quad, then the second, and so on."""
    return group.unflatten(-1, (group.shape[-1] // 4, 4)).mT.flatten(-2)


def from_sequence(sequence: Tensor) -> Tensor:
    return sequence.unflatten(-1, (4, sequence.shape[-1] // 4)).mT.flatten(-2)


def to_columns(blocks: Tensor, weight: PackedWeight, rotate: Callable[[Tensor], Tensor] = hadamard) -> Tensor:
    """Turns (..., blocks, 32) stored values into (..., k) values of the weight's own columns."""
    if weight.column_scales is not None:
        blocks = by_rotation(rotate, blocks, weight.format) * as_floats(weight.column_scales)
    columns = blocks.flatten(-2).narrow(-1, weight.format.lead, weight.format.k)
    return columns if weight.column_order is None else columns[..., weight.column_order.argsort()]


def to_stored_inputs(x: Tensor, quant_format: QuantFormat, column_scales: Tensor | None) -> Tensor:
    """Turns (..., k) inputs, in the stored order, into the (..., blocks, 32) floats that meet the stored values."""
    spare = quant_format.blocks * BLOCK - quant_format.lead - quant_format.k
    blocks = functional.pad(x.float(), (quant_format.lead, spare)).unflatten(-1, (quant_format.blocks, BLOCK))
    return blocks if column_scales is None else by_rotation(hadamard, blocks * as_floats(column_scales), quant_format)


def round_inputs(blocks: Tensor, quant_format: QuantFormat) -> Tensor:
    """Rounds such floats as the kernels do."""

    def rounded(values: Tensor) -> Tensor:
        is_bounded = quant_format.is_wide and quant_format.level_bits <= _BOUNDED_LEVEL_BITS
        step = values.abs().amax(-1, keepdim=True) / (_BOUNDED_CODE if is_bounded else 127)
        if is_bounded:
            runs = values.abs().unflatten(-1, (values.shape[-1] // _BOUNDED_COLUMNS, _BOUNDED_COLUMNS // 4, 2, 2))
            # Half of a run's columns meet in one int16, and rounding adds up to a half to each.
            most = torch.iinfo(torch.int16).max // quant_format.shared_zero - _BOUNDED_COLUMNS // 4 - 1
            step = step.maximum(runs.sum((-3, -1)).flatten(-2).amax(-1, keepdim=True) / most)
        return (values / step.where(step != 0, 1)).round() * step

    return by_rotation(rounded, blocks, quant_format)
