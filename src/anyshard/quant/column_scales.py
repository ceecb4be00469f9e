"""Chooses a weight's column scales from the sizes of its inputs, and whether to rotate it at all."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from anyshard._buffers import check_storage
from anyshard.quant.codec import encode
from anyshard.quant.format import PackedWeight
from anyshard.quant.op import dequantize
from anyshard.spec.quant_format import BLOCK, PANEL, QuantFormat

# Each column counts as having this much more than its own mean square, as a part of a typical column's. A feature
# that is silent in a short sample may not be so in other text.
_INPUT_FLOOR = 0.5
_WEIGHT_FLOOR = 1e-4
# The root mean square of a weight over its column scales. Group scales then lie well within the range of float16.
_SCALED_SIZE = 8.0
# Rotating also helps the rounding of activations, so it is left out only where the weight's error is this much less.
_CLEAR_GAIN = 4

_VALUES_AT_A_TIME = 1 << 17


def choose_column_scales(input_squares: Tensor, weight_squares: Tensor) -> Tensor:
    """The column scales that give a layer's outputs the least error, from each column's mean squares.

    The error of a block is the product of the sizes of its scaled inputs and of its scaled weights, and the
    fourth root of their ratio makes that least. The result has the shape (blocks, 32), and the bits of bfloat16.
    """
    inputs, weights = _floored(input_squares, _INPUT_FLOOR), _floored(weight_squares, _WEIGHT_FLOOR)
    scales = (weights / inputs) ** 0.25
    scales *= (weights / scales**2).mean().sqrt() / _SCALED_SIZE
    padded = functional.pad(scales, (0, -len(scales) % BLOCK), value=1.0)
    return padded.to(torch.bfloat16).view(torch.int16).view(len(padded) // BLOCK, BLOCK)


def _floored(squares: Tensor, floor: float) -> Tensor:
    if not squares.any():
        return torch.ones_like(squares, dtype=torch.float64)
    typical = squares[squares > 0].double().median()
    return squares.double() + floor * typical


def sample_rows(n: int) -> range:
    """A few of a weight's output channels, from all over it."""
    return range(0, n, max(1, n // PANEL))


def is_better_unrotated(rows: Tensor, settings: QuantFormat, column_scales: Tensor, input_squares: Tensor) -> bool:
    """Whether a weight's rows lie on a grid already, as after training for low bits. Rotating would spoil that."""
    plain = PackedWeight.empty(replace(settings.sized(*rows.shape), rotated=False))
    rotated = PackedWeight(replace(plain.format, rotated=True), plain.codes, plain.scales, column_scales)

    def error(packed: PackedWeight) -> float:
        encode(rows, packed)
        return float(((dequantize(packed) - rows).double().square() * input_squares).sum())

    rotated_error = error(rotated)
    try:
        return _CLEAR_GAIN * error(plain) < rotated_error
    except ValueError:  # it is too large for fp16 scales, unless column scales take up its size
        return False


def column_squares(rows: Tensor) -> Tensor:
    """The sum of each column's squares, in float64 and on the CPU."""
    sums = torch.zeros(rows.shape[1], dtype=torch.float64)
    for slab in rows.detach().split(max(1, _VALUES_AT_A_TIME // max(1, rows.shape[1]))):
        sums += slab.cpu().double().square().sum(0)
    return sums


def quantize_weights(weights: Tensor, settings: QuantFormat, input_squares: Tensor | None) -> PackedWeight:
    """Quantizes a stack of shape (experts, n, k). With its inputs' mean squares, (experts, k), it may be rotated."""
    check_storage(weights)
    experts, n, k = weights.shape
    weights, column_scales = weights.detach(), None
    if input_squares is not None and weights.numel():
        pairs = zip(input_squares, weights)
        column_scales = torch.stack([choose_column_scales(x, column_squares(weight) / n) for x, weight in pairs])
        if is_better_unrotated(weights[0, sample_rows(n)].cpu(), settings, column_scales[0], input_squares[0]):
            column_scales = None
    packed = PackedWeight.empty(replace(settings.sized(n, k), rotated=column_scales is not None), (experts,))
    packed = packed._replace(column_scales=column_scales)
    for index, weight in enumerate(weights):
        encode(weight, packed.expert(index))
    return packed
