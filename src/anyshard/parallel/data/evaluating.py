"""The loss of all ranks together, where there is no backward pass."""

import math
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from anyshard.comm import MeshContext
from anyshard.parallel.data.loss_terms import find_terms
from anyshard.parallel.data.weights import ROWS, RankLoss, Term, Totals

_MAX_KEPT = 64  # elements of a tensor that may be the factors of a loss's terms


def without_activations() -> AbstractContextManager[None]:
    """Inside, autograd records a graph from which a loss's terms can be read, and which holds no large tensors."""
    return saved_tensors_hooks(_pack, _unpack)


def _pack(tensor: Tensor) -> Any:
    return tensor.detach() if tensor.numel() <= _MAX_KEPT else (tensor.shape, tensor.dtype, tensor.device)


def _unpack(saved: Any) -> Tensor:
    return saved if isinstance(saved, Tensor) else torch.zeros((), dtype=saved[1], device=saved[2]).expand(saved[0])


def read_loss(loss: Tensor, rows: float, weight: float | None) -> RankLoss:
    terms = [Term(ROWS)]
    if weight is None and loss.requires_grad and loss.numel() == 1:
        terms = [term for term, _ in find_terms([get_gradient_edge(loss)], [torch.ones_like(loss)])]
    return RankLoss(terms, float(loss.detach().mean()), rows, weight)


def loss_of_all_ranks(own: RankLoss | None, context: MeshContext) -> float:
    """All ranks call this. A loss of no items is NaN, as in one process."""
    totals = Totals()
    totals.add([RankLoss.from_json(each) for each in context.all_gather_json(own or RankLoss())], averages=True)
    return totals.loss() if any(totals.counts.values()) else math.nan
