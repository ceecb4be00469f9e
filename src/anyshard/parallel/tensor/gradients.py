"""Gradients at the borders of a region: those that enter must be equal on all ranks, and those that leave summed."""

import weakref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard.distributed import COMPUTED_TOLERANCE, MeshContext, Summary
from anyshard.parallel.tensor.mappings import enters_region, leaves_region
from anyshard.tensor import gives_local_part

_SAME_GRADIENTS = (
    "a split model needs the same loss on every rank, from the same labels, other modules and random numbers. "
    "Its ranks must get equal gradients"
)
# By the id of a running backward pass, which holds the summary until it ends.
_summaries: weakref.WeakValueDictionary[tuple[int, MeshContext], Summary] = weakref.WeakValueDictionary()


def require_equal_gradients(whole: Tensor, context: MeshContext) -> None:
    """Takes a value that the ranks have joined. A backward pass raises as it ends if their gradients of it differ."""
    if not torch.compiler.is_dynamo_compiling() and whole.grad_fn is not None and context.size > 1:
        whole.grad_fn.register_prehook(partial(_summarize, context))


def _summarize(context: MeshContext, gradients: tuple[Tensor | None, ...]) -> None:
    key = _torch.backward_id(), context
    summary = _summaries.get(key)
    if summary is None:
        summary = _summaries[key] = Summary()
        _torch.after_backward(partial(_compare, summary, context))
    if gradients[0] is not None:
        with _torch.outside_transforms():
            summary.add(_torch.unwrapped(gradients[0]))


def _compare(summary: Summary, context: MeshContext) -> None:
    with _torch.outside_transforms():
        summary.require_alike(context, _SAME_GRADIENTS, tolerance=COMPUTED_TOLERANCE)


def require_summed_gradients(last_node: Any, row_layer: str, model: nn.Module | None, gradients: object) -> None:
    """Raises if a gradient could flow out of a region without being summed. It runs as the backward pass enters it."""
    pending, seen = [last_node], {None}
    while pending:
        node = pending.pop()
        if node in seen or enters_region(node) or gives_local_part(node) or not _torch.backward_needs(node):
            continue
        seen.add(node)
        if leaves_region(node) or not node.next_functions:
            names = {parameter: name for name, parameter in model.named_parameters()} if model is not None else {}
            culprit = names.get(getattr(node, "variable", None), "a tensor that needs a gradient")  # type: ignore[arg-type]
            raise RuntimeError(
                f"{culprit} is used between {row_layer} and its column layers, where each rank would find only a part "
                "of its gradient. Use it outside them, or make it a parameter of a module with the style "
                "replicated_with_grad_allreduce"
            )
        pending += [earlier for earlier, _ in node.next_functions]


def is_within_region(x: Tensor) -> bool:
    """Whether a tensor that needs a gradient was computed in a region that has not ended since."""
    pending: list[Any] = [x.grad_fn]
    seen = {None}
    while pending:
        node = pending.pop()
        if node in seen or leaves_region(node):
            continue
        if enters_region(node) or gives_local_part(node):
            return True
        seen.add(node)
        pending += [earlier for earlier, _ in node.next_functions]
    return False
