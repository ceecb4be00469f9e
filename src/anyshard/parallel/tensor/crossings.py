"""Between values that all ranks hold whole and values of which each has a part, forward and backward."""

from typing import Any

import torch
from torch import Tensor

from anyshard.comm import MeshContext
from anyshard.layout import REPLICATE, ResolvedShard, Runs
from anyshard.tensor import redistribute_local, take


def enter(x: Tensor, context: MeshContext) -> Tensor:
    """`x`, about to be used for different work on each rank. Its gradients will add up."""
    return _Enter.apply(x, context) if _is_tracked(x) else x


def leave(x: Tensor, context: MeshContext) -> Tensor:
    """The sum of the ranks' `x`, which is used up."""
    if _is_tracked(x):
        return _Leave.apply(x, context)
    context.all_reduce(x)
    return x


def gather(x: Tensor, context: MeshContext, dim: int, runs: Runs) -> Tensor:
    return _Gather.apply(x, context, ResolvedShard(dim % x.ndim, runs)) if context.size > 1 else x


def _is_tracked(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class _Enter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, context: MeshContext) -> Tensor:
        ctx.context = context
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Leave.apply(grad, ctx.context), None


class _Leave(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, context: MeshContext) -> Tensor:
        ctx.context = context
        context.all_reduce(result := x.clone(memory_format=torch.contiguous_format))
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return enter(grad, ctx.context), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, context: MeshContext, cut: ResolvedShard) -> Tensor:
        ctx.context, ctx.cut = context, cut
        shape = (*x.shape[: cut.dim], cut.runs.size, *x.shape[cut.dim + 1 :])
        # Detached, or autograd would take it for a view and forbid writing to it.
        return redistribute_local(x, context, shape, (cut,), (REPLICATE,)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return take(enter(grad, ctx.context), ctx.cut.dim, ctx.cut.runs.ranges(ctx.context.rank)), None, None
