"""Notes the count and the value of each mean or sum in autograd's graph, which keeps neither."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd.graph import Node

from anyshard import _torch

_MEAN = 1  # aten's code for reduction="mean"
_KEY = "anyshard.reduction"


class Reduction(NamedTuple):
    op: str
    divisor: float | Tensor | None  # a mean's count. None for a sum.
    value: Tensor | None


def _elements(args: Any, result: Any) -> float:
    return args[0].numel()


def _rows(args: Any, result: Any) -> float:
    return math.prod(args[0].shape[:-1])


def _label_weights(args: Any, result: Any) -> Tensor:
    return result[1].detach()


# For each of aten's losses, the position of its `reduction`, and its count. torch builds its others from these, from
# `mean`, or from a sum and a division.
_LOSSES: dict[str, tuple[int, Callable[[Any, Any], Any]]] = {
    "nll_loss_forward": (3, _label_weights),
    "nll_loss2d_forward": (3, _label_weights),
    "mse_loss": (2, _elements),
    "smooth_l1_loss": (2, _elements),
    "huber_loss": (2, _elements),
    "soft_margin_loss": (2, _elements),
    "binary_cross_entropy": (3, _elements),
    "binary_cross_entropy_with_logits": (4, _elements),
    "multi_margin_loss": (5, _rows),
    "multilabel_margin_loss_forward": (2, _rows),
}


@functools.cache
def watch_reductions(device_type: str) -> None:
    for op in ("mean", "sum", *_LOSSES):
        _torch.wrap_kernel(op, device_type, functools.partial(_run_and_note, op))


def _run_and_note(op: str, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = kernel(*args, **kwargs)
    value = result[0] if isinstance(result, (tuple, list)) else result
    if value.grad_fn is None or value.ndim or _torch.is_being_traced():
        return result
    if op in _LOSSES:
        position, count_of = _LOSSES[op]
        is_mean = len(args) <= position or args[position] == _MEAN
    else:
        is_mean, count_of = op == "mean", _elements
    # A copy, as `loss += ...` would change it.
    value.grad_fn.metadata[_KEY] = Reduction(op, count_of(args, result) if is_mean else None, value.detach().clone())
    return result


def reduction_of(node: Node) -> Reduction | None:
    """The mean or the sum that gave a scalar, if `node` is one's."""
    noted = node.metadata.get(_KEY)  # type: ignore[attr-defined]
    if noted is None and node.name() in ("MeanBackward1", "SumBackward1"):  # over dims that were named
        count = math.prod(_torch.output_shape(*node.next_functions[0]))
        noted = Reduction("mean", count, None) if node.name() == "MeanBackward1" else Reduction("sum", None, None)
    if noted is None or noted.op in _LOSSES:
        return noted
    inner = node.next_functions[0][0]
    if inner is not None and inner.name() == "MeanBackward1" and 0 in _torch.reduced_dims(inner):
        # As in `x.mean(0).sum()`, the inner mean is the one over the batch.
        return Reduction("mean", math.prod(_torch.output_shape(*inner.next_functions[0])), noted.value)
    return noted
