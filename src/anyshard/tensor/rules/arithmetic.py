"""Steps that decompositions share. They work on plain and sharded tensors alike."""

import torch
from torch import Tensor


def widened(x: Tensor) -> Tensor:
    """`x` in the dtype that torch's kernels accumulate in."""
    return x.float() if x.is_floating_point() and x.element_size() < 4 else x


def reduce_partial(x: Tensor) -> Tensor:
    """Reduces `x` if it is partial, so that its later uses need not each do so. Any op that is not linear would do."""
    return x.to(x.dtype, copy=True)


def flat_indices(x: Tensor, dims: list[int]) -> Tensor:
    """Each element's row-major position within `dims`, sharded as `x` is."""
    result = torch.zeros_like(x, dtype=torch.int64)
    step = 1
    for dim in reversed(dims):
        ramp = torch.arange(x.shape[dim], device=x.device) * step
        result += ramp.view(-1, *[1] * (x.ndim - 1 - dim))
        step *= x.shape[dim]
    return result
