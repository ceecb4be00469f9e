"""Makes rotated layers, and measures errors."""

import torch

from anyshard.quant import QuantFormat, quantize_linear


def quantized(linear, bits=4, group_size=32, zero_point=False, rotated=True):
    """A rotated layer's column scales are for inputs of very different sizes."""
    input_squares = torch.randn(1, linear.in_features).mul(2).exp() if rotated else None
    return quantize_linear(linear, QuantFormat.unsized(bits, group_size, zero_point), input_squares)


def relative_error(found, expected):
    return float((found.detach().double() - expected.detach().double()).norm() / expected.detach().double().norm())
