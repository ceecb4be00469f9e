"""The ways that ranks' values combine."""

from collections.abc import Callable

import torch
from torch import Tensor

REDUCE_OPS: dict[str, Callable[..., Tensor]] = {
    "sum": torch.add,
    "prod": torch.mul,
    "max": torch.maximum,
    "min": torch.minimum,
}


def widened(tensor: Tensor) -> Tensor:
    """A float32 copy of a narrower float, and any other tensor as it is."""
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def reduce_rows(rows: Tensor, op: str) -> Tensor:
    """Reduces the first dim in order, so that every rank gets the same bits."""
    wide = widened(rows)
    result = wide[0].clone()
    for row in wide[1:]:
        REDUCE_OPS[op](result, row, out=result)
    return result.to(rows.dtype)
