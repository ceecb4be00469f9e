"""Between values that all ranks hold whole and values of which each has a part, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from anyshard.comm import Ranks
from anyshard.layout import REPLICATE, Cut, Runs
from anyshard.tensor import move, take


def enter(x: Tensor, ranks: Ranks) -> Tensor:
    """`x`, about to be used for different work on each rank. Its gradients will add up."""
    return _Enter.apply(x, ranks) if _is_tracked(x) else x


def leave(x: Tensor, ranks: Ranks) -> Tensor:
    """The sum of the ranks' `x`, which is used up."""
    if _is_tracked(x):
        return _Leave.apply(x, ranks)
    ranks.all_reduce(x)
    return x


def gather(x: Tensor, ranks: Ranks, dim: int, runs: Runs) -> Tensor:
    return _Gather.apply(x, ranks, Cut(dim % x.ndim, runs)) if ranks.size > 1 else x


def _is_tracked(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Leave.apply(grad, ctx.ranks), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks) -> Tensor:
        ctx.ranks = ranks
        ranks.all_reduce(result := x.clone(memory_format=torch.contiguous_format))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return enter(grad, ctx.ranks), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ranks: Ranks, cut: Cut) -> Tensor:
        ctx.ranks, ctx.cut = ranks, cut
        shape = (*x.shape[: cut.dim], cut.runs.size, *x.shape[cut.dim + 1 :])
        # Detached, or autograd would take it for a view and forbid writing to it.
        return move(x, ranks, shape, (cut,), (REPLICATE,)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return take(enter(grad, ctx.ranks), ctx.cut.dim, ctx.cut.runs.ranges(ctx.ranks.index)), None, None
