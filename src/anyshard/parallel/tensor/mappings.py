"""Differentiable ways into and out of a region, under Megatron-LM's names.

Outside a region all ranks hold the same values. Inside, each has its own.
"""

from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.comm import MeshContext
from anyshard.layout import REPLICATE, ResolvedShard, Runs
from anyshard.tensor import redistribute_local, take


def copy_to_region(x: Tensor, context: MeshContext) -> Tensor:
    """Returns `x`, whose gradient will be summed over the ranks."""
    return _Copy.apply(x, context) if _is_tracked(x) else x


def reduce_from_region(x: Tensor, context: MeshContext) -> Tensor:
    """Returns the sum of the ranks' `x`, which it may overwrite."""
    if _is_tracked(x):
        return _Reduce.apply(x, context)
    context.all_reduce(x)
    return x


def gather_from_region(x: Tensor, context: MeshContext, dim: int, runs: Runs) -> Tensor:
    """Joins the ranks' `x` along a dim whose owners are `runs`."""
    if context.size == 1:
        return x
    return _Gather.apply(x, context, ResolvedShard(dim % x.ndim, runs))


def enters_region(node: object) -> bool:
    """Whether a node of autograd's graph is that of `copy_to_region`."""
    return _torch.function_of(node) is _Copy


def leaves_region(node: object) -> bool:
    """Whether a node of autograd's graph is that of a reduction or a gather."""
    return _torch.function_of(node) in (_Reduce, _Gather)


def _is_tracked(x: Tensor) -> bool:
    return x.requires_grad and torch.is_grad_enabled()


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, context: MeshContext) -> Tensor:
        ctx.context = context
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Reduce.apply(grad, ctx.context), None


class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, context: MeshContext) -> Tensor:
        ctx.context = context
        result = x.clone(memory_format=torch.contiguous_format)
        context.all_reduce(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return copy_to_region(grad, ctx.context), None


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, context: MeshContext, shard: ResolvedShard) -> Tensor:
        ctx.context, ctx.shard = context, shard
        shape = (*x.shape[: shard.dim], shard.runs.size, *x.shape[shard.dim + 1 :])
        # Detached, or autograd would take it for a view and forbid writing to it.
        return redistribute_local(x, context, shape, (shard,), (REPLICATE,)).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        own = ctx.shard.runs.indices(ctx.context.rank)
        return take(copy_to_region(grad, ctx.context), ctx.shard.dim, own), None, None
