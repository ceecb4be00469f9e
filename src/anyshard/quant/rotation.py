"""Column scales and the Hadamard transform, which make a weight lose less when it is rounded.

A rotated weight is `(stored @ H) * column_scales`, where H acts on each block of 32 columns, or on each wide group. The
scales give more precision to the columns whose inputs are large, and H then spreads every outlier over its columns.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from anyshard.spec.quant_format import BLOCK, QuantFormat
from anyshard.spec.schemes import WIDE_GROUP


def by_rotation(transform: Callable[[Tensor], Tensor], blocks: Tensor, quant_format: QuantFormat) -> Tensor:
    """Transforms (..., blocks, 32) values, with the columns that are rotated together along the last dim."""
    if not quant_format.is_wide:
        return transform(blocks)
    columns = blocks.flatten(-2)
    groups, rest = divmod(columns.shape[-1], WIDE_GROUP)
    whole, last = columns.split([groups * WIDE_GROUP, rest], -1)
    found = transform(whole.unflatten(-1, (groups, WIDE_GROUP))).flatten(-2)
    return (torch.cat([found, transform(last)], -1) if rest else found).unflatten(-1, (blocks.shape[-2], BLOCK))


def hadamard(values: Tensor) -> Tensor:
    """Multiplies the last dim by H. It adds in the kernels' order, and H @ H is the size times the identity."""
    for _ in range(int(values.shape[-1]).bit_length() - 1):
        even, odd = values[..., 0::2], values[..., 1::2]
        values = torch.cat([even + odd, even - odd], dim=-1)
    return values


def hadamard_by_product(values: Tensor) -> Tensor:
    """The same up to rounding, in a third of the time."""
    return values @ hadamard(torch.eye(values.shape[-1], dtype=values.dtype, device=values.device))


def as_floats(column_scales: Tensor) -> Tensor:
    """The values of column scales, which are held as the bits of bfloat16."""
    return column_scales.view(torch.bfloat16).float()
