"""Applies weights to gradients as they flow through autograd's graph."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from anyshard.distributed import MeshContext
from anyshard.parallel.data.loss_terms import Edge
from anyshard.tensor import ShardedTensor, get_spec

Gradients = tuple[Tensor | None, ...]


def is_spread_over(tensor: object, context: MeshContext) -> bool:
    """Whether a tensor's mesh includes the axis along which the batch is divided."""
    return (
        isinstance(tensor, ShardedTensor) and context.size > 1 and context.groups[0] in get_spec(tensor).context.groups
    )


def scale_terms(
    roots: Sequence[GradientEdge],
    gradients: Sequence[Any],
    weights: Sequence[tuple[Sequence[Edge], float | None]],
    hooks: ExitStack,
) -> list[Tensor | None]:
    """Weights each term's edges, and returns the roots' gradients. A term whose weight is None is left out.

    A mean of nothing would turn even a gradient of 0 into NaN. So its result is replaced by zeros, which is what one
    process would give these rows. Any other term of weight 0 is left out.
    """
    scaled = list(gradients[: len(roots)])
    for edges, weight in weights:
        for parent, index, reduction in edges if weight != 1 else ():
            if weight == 0 and reduction is not None:
                hooks.enter_context(reduction.register_hook(_zeros))
            elif parent is not None:
                hooks.enter_context(parent.register_hook(partial(_scale, index, weight)))
            elif weight:
                scaled[index] = scaled[index] * weight
            else:
                hooks.enter_context(roots[index].node.register_prehook(partial(_scale, roots[index].output_nr, None)))
    return scaled


def _zeros(grads: Gradients, *_: object) -> Gradients:
    return tuple(None if grad is None else torch.zeros_like(grad) for grad in grads)


def unscale_leaves(accumulators: Sequence[Any], weight: float, context: MeshContext, hooks: ExitStack) -> None:
    """Gives tensors that no wrapper holds the gradient of this rank's own loss, as nothing will sum theirs."""
    for node in accumulators if weight != 1 else ():
        if not is_spread_over(node.variable, context):
            hooks.enter_context(node.register_prehook(partial(_scale, 0, 1 / weight)))


def _scale(index: int, factor: float | None, grads: Gradients, *_: object) -> Gradients:
    grad = grads[index]
    return (*grads[:index], grad * factor if factor and grad is not None else None, *grads[index + 1 :])
