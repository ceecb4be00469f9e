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


def reduce_rows(rows: Tensor, op: str) -> Tensor:
    """Reduces the first dim in order, so that every rank gets the same bits."""
    is_narrow_float = rows.is_floating_point() and rows.element_size() < 4
    wide = rows.float() if is_narrow_float else rows
    result = wide[0].clone()
    for row in wide[1:]:
        REDUCE_OPS[op](result, row, out=result)
    return result.to(rows.dtype)
