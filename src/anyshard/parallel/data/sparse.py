"""Gives SparseAdam the sparse gradients that it needs. They are reduced in dense form, which other optimizers need."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from anyshard.distributed import MeshContext

# For each parameter, a mask of the rows that its `.grad` would list in one process. SparseAdam moves a listed row even
# if its gradient is zero, so the values alone cannot tell.
_listed_rows = WeakTensorKeyDictionary()


def note_rows(parameter: Tensor, sparse_grad: Tensor) -> None:
    """Records the rows of a gradient that this rank has computed."""
    _rows_of(parameter)[sparse_grad.coalesce().indices()[0]] = True


def merge_rows(parameter: Tensor, context: MeshContext) -> None:
    """Gives every rank the rows that any has recorded."""
    context.all_reduce(_rows_of(parameter), "max")
    _watch_optimizers()


def forget_rows(parameter: Tensor) -> None:
    if _listed_rows:
        _listed_rows.pop(parameter, None)


def _rows_of(parameter: Tensor) -> Tensor:
    if parameter not in _listed_rows:
        _listed_rows[parameter] = torch.zeros(len(parameter), dtype=torch.bool, device=parameter.device)
    return _listed_rows[parameter]


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not isinstance(optimizer, torch.optim.SparseAdam):
        return
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            mask = _listed_rows.pop(parameter, None)
            if mask is not None and parameter.grad is not None and not parameter.grad.is_sparse:
                rows = mask.nonzero().T
                values = parameter.grad[mask]
                parameter.grad = torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)
