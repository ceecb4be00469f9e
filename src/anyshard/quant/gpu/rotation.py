"""The Hadamard transform of each block, or of each wide group, on tensor cores."""

import triton
import triton.language as tl

from anyshard.quant.gpu.unpacking import BLOCK, BLOCKS, COLUMNS


@triton.jit
def widened(bfloat16_bits: tl.tensor) -> tl.tensor:
    return (bfloat16_bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)


@triton.jit
def _butterfly(values: tl.tensor) -> tl.tensor:
    """The sum and the difference of the last dim's two halves, in the dim before it."""
    first, second = values.split()
    return tl.join(first + second, first - second).permute(0, 1, 3, 2)


@triton.jit
def rotate(values: tl.tensor, IS_WIDE: tl.constexpr, DTYPE: tl.constexpr, PRECISION: tl.constexpr) -> tl.tensor:
    """Transforms float32 rows of 128 columns, with a product in DTYPE.

    A last group of 64 columns needs no transform of its own: with zeros after it, that is the first half of this one.
    """
    ROWS: tl.constexpr = values.shape[0]
    if IS_WIDE:
        by_block = values.reshape(ROWS, 2, 2, BLOCK).permute(0, 3, 1, 2)
        values = _butterfly(_butterfly(by_block)).permute(0, 2, 3, 1)
    index = tl.arange(0, BLOCK).to(tl.uint32)
    parity = (0x96696996 >> (index[:, None] & index[None, :]) & 1).to(tl.int32)  # bit i is the parity of i
    blocks = values.reshape(ROWS * BLOCKS, BLOCK).to(DTYPE)
    return tl.dot(blocks, (1 - 2 * parity).to(DTYPE), input_precision=PRECISION).reshape(ROWS, COLUMNS)
