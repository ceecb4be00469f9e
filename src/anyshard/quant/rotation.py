"""Column scales and the Hadamard transform, which make a weight lose less when it is rounded.

A rotated weight is `(stored @ H) * column_scales`, where H acts on each block of 32 columns. The scales give more
precision to the columns whose inputs are large, and H then spreads every outlier over its block.
"""

import torch
from torch import Tensor

from anyshard.spec.quant_format import BLOCK


def hadamard(blocks: Tensor) -> Tensor:
    """Multiplies the last dim, of 32, by H. It adds in the kernels' order, and H @ H is 32 times the identity."""
    for _ in range(BLOCK.bit_length() - 1):
        even, odd = blocks[..., 0::2], blocks[..., 1::2]
        blocks = torch.cat([even + odd, even - odd], dim=-1)
    return blocks


def hadamard_by_product(blocks: Tensor) -> Tensor:
    """The same up to rounding, in a third of the time."""
    return blocks @ hadamard(torch.eye(BLOCK, dtype=blocks.dtype, device=blocks.device))


def as_floats(column_scales: Tensor) -> Tensor:
    """The values of column scales, which are held as the bits of bfloat16."""
    return column_scales.view(torch.bfloat16).float()
