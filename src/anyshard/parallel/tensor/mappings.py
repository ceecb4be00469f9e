"""Differentiable ways into and out of a region, under Megatron-LM's names.

Outside a region all ranks hold the same values. Inside, each has its own.
"""

from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.layout import REPLICATE, ResolvedShard, Runs
from anyshard.tensor import Output, in_graph, redistribute_local, run_or_record, take


def copy_to_region(x: Tensor, context: MeshContext) -> Tensor:
    """Returns `x`, whose gradient will be summed over the ranks."""
    return in_graph(_copy, x, context)


def reduce_from_region(x: Tensor, context: MeshContext) -> Tensor:
    """Returns the sum of the ranks' `x`, which it may overwrite."""
    return in_graph(_reduce, x, context)


def gather_from_region(x: Tensor, context: MeshContext, dim: int, runs: Runs) -> Tensor:
    """Joins the ranks' `x` along a dim whose owners are `runs`."""
    return x if context.size == 1 else in_graph(_gather, x, context, dim, runs)


def enters_region(node: object) -> bool:
    """Whether a node of autograd's graph is that of `copy_to_region`."""
    return hasattr(node, "enters_region")


def leaves_region(node: object) -> bool:
    """Whether a node of autograd's graph is that of a reduction or a gather."""
    return hasattr(node, "leaves_region")


def _is_tracked(x: Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or _torch.are_transforms_active()


def _copy(x: Tensor, context: MeshContext) -> Tensor:
    return _Copy.apply(x, context) if _is_tracked(x) else x


def _reduce(x: Tensor, context: MeshContext) -> Tensor:
    if _is_tracked(x) or _torch.is_traced(x):
        return _Reduce.apply(x, context)
    context.all_reduce(x)
    return x


def _gather(x: Tensor, context: MeshContext, dim: int, runs: Runs) -> Tensor:
    return _Gather.apply(x, context, ResolvedShard(dim % x.ndim, runs))


@_torch.with_known_signature
class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, context: MeshContext) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.context, ctx.enters_region = inputs[1], True

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _Reduce.apply(grad, ctx.context), None


@_torch.with_known_signature
class _Reduce(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, context: MeshContext) -> Tensor:
        def add_up(tensors: list[Tensor]) -> list[Tensor]:
            result = tensors[0].clone(memory_format=torch.contiguous_format)
            context.all_reduce(result)
            return [result]

        return run_or_record(add_up, x, [Output(x.shape, x.dtype)])[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.context, ctx.leaves_region = inputs[1], True

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return copy_to_region(grad, ctx.context), None


@_torch.with_known_signature
class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(x: Tensor, context: MeshContext, shard: ResolvedShard) -> Tensor:
        def whole_shape(part: Tensor) -> tuple[int, ...]:
            return (*part.shape[: shard.dim], shard.runs.size, *part.shape[shard.dim + 1 :])

        def join(tensors: list[Tensor]) -> list[Tensor]:
            return [redistribute_local(tensors[0], context, whole_shape(tensors[0]), (shard,), (REPLICATE,))]

        whole = run_or_record(join, x, [Output(whole_shape(x), x.dtype)])
        # Detached, or autograd would take it for a view and forbid writing to it.
        return whole[0].detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        _, ctx.context, ctx.shard = inputs
        ctx.leaves_region = True

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        own = ctx.shard.runs.indices(ctx.context.rank)
        return take(copy_to_region(grad, ctx.context), ctx.shard.dim, own), None, None
