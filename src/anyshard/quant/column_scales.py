"""Chooses a weight's column scales from the sizes of its inputs, and whether to rotate it at all."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from anyshard._buffers import check_storage
from anyshard.quant.codec import encode
from anyshard.quant.format import PackedWeight
from anyshard.quant.op import dequantize
from anyshard.quant.rotation import as_floats
from anyshard.spec.quant_format import BLOCK, PANEL, QuantFormat

# Each column counts as having this much more than its own mean square, as a part of a typical column's. A feature
# that is silent in a short sample may not be so in other text.
_INPUT_FLOOR = 0.5
_WEIGHT_FLOOR = 1e-4
# The root mean square of a weight over its column scales. Group scales then lie well within the range of float16.
_SCALED_SIZE = 8.0
# Rotating also helps the rounding of activations, so it is left out only where the weight's error is this much less.
_CLEAR_GAIN = 4

# Weights share column scales if none's error grows by more than this factor, and their sizes are within this ratio.
_MOST_SHARED_ERROR, _MOST_SIZE_RATIO = 1.03, 30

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


def shared_column_scales(input_squares: Tensor, weight_squares: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """One set for weights that read one input, which is then rounded once. Any that would lose by it are left out."""
    inputs, names = _floored(input_squares, _INPUT_FLOOR), list(weight_squares)
    while len(names) > 1:
        weights = torch.stack([_floored(weight_squares[name], _WEIGHT_FLOOR) for name in names])
        sizes = weights.mean(1, keepdim=True)
        shared = choose_column_scales(input_squares, (weights / sizes).mean(0) * sizes.log().mean().exp())
        squares = as_floats(shared).flatten()[: len(inputs)].double().square()
        growth = (weights / squares).sum(1) * (inputs * squares).sum() / (weights * inputs).sqrt().sum(1).square()
        if growth.max() < _MOST_SHARED_ERROR and sizes.max() < _MOST_SIZE_RATIO**2 * sizes.min():
            return dict.fromkeys(names, shared)
        del names[int(growth.argmax())]
    return {}


def column_scales_in(quant_format: QuantFormat, column_scales: Tensor) -> Tensor:
    """Those scales, or a stack of them, as a weight of this sized format holds them.

    In wide groups they get random signs, or H would gather a mean that the columns share into one of them.
    """
    if not quant_format.is_wide:
        return column_scales
    spare = quant_format.blocks - column_scales.shape[-2]
    padded = functional.pad(column_scales.view(torch.bfloat16), (0, 0, 0, spare), value=1.0)
    # A hash of the column, as torch's random numbers may change, and a resumed run must get the weights that it had.
    mixed = torch.arange(quant_format.blocks * BLOCK, device="cpu") * 0x9E3779B1 % 2**32
    is_negative = ((mixed ^ mixed >> 15) * 0x2C1B3C6D >> 31 & 1).bool().view(-1, BLOCK)
    return padded.where(~is_negative, -padded).view(torch.int16)


def _floored(squares: Tensor, floor: float) -> Tensor:
    if not squares.any():
        return torch.ones_like(squares, dtype=torch.float64)
    typical = squares[squares > 0].double().median()
    return squares.double() + floor * typical


def sample_rows(n: int) -> range:
    """A few of a weight's output channels, from all over it."""
    return range(0, n, max(1, n // PANEL))


def is_better_unrotated(
    rows: Tensor, settings: QuantFormat, unrotated: QuantFormat, column_scales: Tensor, input_squares: Tensor
) -> bool:
    """Whether a weight's rows lie on a grid already, as after training for low bits. Rotating would spoil that."""
    plain = PackedWeight.empty(unrotated.sized(*rows.shape))
    rotated = PackedWeight.empty(replace(settings.sized(*rows.shape), rotated=True))._replace(
        column_scales=column_scales
    )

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
    """Quantizes a stack of shape (experts, n, k). Its inputs' mean squares, (experts, k), give it column scales."""
    check_storage(weights)
    experts, n, k = weights.shape
    weights, column_scales = weights.detach(), None
    quant_format = settings.sized(n, k)
    if settings.is_wide and input_squares is None:
        input_squares = torch.ones(experts, k, device="cpu")
    if input_squares is not None and (weights.numel() or settings.is_wide):
        pairs = zip(input_squares, weights)
        chosen = [choose_column_scales(x, column_squares(weight) / max(1, n)) for x, weight in pairs]
        column_scales = column_scales_in(quant_format, torch.stack(chosen))
        if not settings.is_wide:
            rows, unrotated = weights[0, sample_rows(n)].cpu(), replace(settings, rotated=False)
            if is_better_unrotated(rows, settings, unrotated, column_scales[0], input_squares[0]):
                column_scales = None
    packed = PackedWeight.empty(replace(quant_format, rotated=column_scales is not None), (experts,))
    packed = packed._replace(column_scales=column_scales)
    for index, weight in enumerate(weights):
        encode(weight, packed.expert(index))
    return packed
