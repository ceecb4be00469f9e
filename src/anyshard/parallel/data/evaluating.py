"""The loss of all ranks together, where there is no backward pass."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from anyshard.distributed import MeshContext
from anyshard.parallel.data.loss_terms import find_terms
from anyshard.parallel.data.loss_weights import ROWS, RankLoss, Term, Totals

_MAX_KEPT = 64  # elements of a tensor that may be the factors of a loss's terms


@contextmanager
def recording_terms() -> Iterator[None]:
    """Within `no_grad`, this records a graph from which a loss's terms can be read, and which holds no activations."""
    with torch.enable_grad(), saved_tensors_hooks(_pack, _unpack), _DetachingForNumpy():
        yield


class _DetachingForNumpy(TorchFunctionMode):
    """Code that was written for `no_grad` does not detach a tensor before it makes an array of it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.numpy, Tensor.__array__):
            args = args[0].detach(), *args[1:]
        return func(*args, **kwargs or {})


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
