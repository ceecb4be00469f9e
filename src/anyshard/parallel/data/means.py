"""Notes the count and the value of each mean or sum in autograd's graph, which keeps neither."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import Node

from anyshard import _torch

_MEAN, _SUM = 1, 2  # aten's codes for `reduction`
_MAX_DEPTH = 8  # of ops between two means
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


# The same position, for those that are built from a plain `sum` with reduction="sum".
_COMPOSITE_LOSSES = {
    "cross_entropy_loss": 3,
    "l1_loss": 2,
    "kl_div": 2,
    "poisson_nll_loss": 5,
    "hinge_embedding_loss": 3,
    "cosine_embedding_loss": 4,
    "margin_ranking_loss": 4,
    "triplet_margin_loss": 7,
    "ctc_loss.Tensor": 5,
    "ctc_loss.IntList": 5,
}


@functools.cache
def watch_reductions(device_type: str) -> None:
    for op in ("mean", "sum", *_LOSSES, *_COMPOSITE_LOSSES):
        _torch.wrap_kernel(op, device_type, functools.partial(_run_and_note, op))
    _torch.wrap_kernel("nansum", device_type, functools.partial(_run_and_note, "sum"))


def _run_and_note(op: str, kernel: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    result = kernel(*args, **kwargs)
    value = result[0] if isinstance(result, (tuple, list)) else result
    if value.grad_fn is None or value.ndim or _torch.is_being_traced():
        return result
    count_of: Callable[[Any, Any], Any]
    if op in _COMPOSITE_LOSSES:
        position, is_mean, count_of = _COMPOSITE_LOSSES[op], False, _elements
        if len(args) <= position or args[position] != _SUM:
            return result
    elif op in _LOSSES:
        position, count_of = _LOSSES[op]
        is_mean = len(args) <= position or args[position] == _MEAN
    else:
        is_mean, count_of = op == "mean", _elements
    # A copy, as `loss += ...` would change it.
    value.grad_fn.metadata[_KEY] = Reduction(op, count_of(args, result) if is_mean else None, value.detach().clone())
    return result


def is_noted(node: Node) -> bool:
    """Whether it is a loss's, or that of a mean or a sum of a whole tensor."""
    return _KEY in node.metadata  # type: ignore[operator]


def reduction_of(node: Node) -> Reduction | None:
    """The mean or the sum that gave a scalar, if `node` is one's."""
    noted: Reduction | None = node.metadata.get(_KEY)  # type: ignore[attr-defined]
    if noted is None and node.name() in ("MeanBackward1", "SumBackward1"):  # over dims that were named
        count = math.prod(_torch.output_shape(*node.next_functions[0]))
        noted = Reduction("mean", count, None) if node.name() == "MeanBackward1" else Reduction("sum", None, None)
    if noted is not None and noted.op in ("mean", "sum") and (inner := _count_of_mean_over_rows(node)) is not None:
        return Reduction("mean", inner, noted.value)
    return noted


def _count_of_mean_over_rows(node: Any) -> float | None:
    """In `(x.mean(0) * w).sum()` and `(x.sum(0) / n).mean()`, the inner mean is the one over the batch."""
    count: float | None = None
    above, (node, output) = node, node.next_functions[0]
    for _ in range(_MAX_DEPTH):
        if node is None or not node.next_functions:
            break
        shape, inputs = _torch.output_shape(node, output), [each for each in node.next_functions if each[0]]
        if node.name() not in ("MeanBackward1", "SumBackward1"):  # only elementwise ops are followed
            inputs = [each for each in inputs if _torch.output_shape(*each) == shape]
        elif 0 in _torch.reduced_dims(node) and node.name() == "MeanBackward1":
            count = math.prod(_torch.output_shape(*inputs[0]))
        elif 0 in _torch.reduced_dims(node) and (divisor := constant_divisor(above)) is not None:
            count = abs(divisor) * math.prod(shape)
        above, (node, output) = node, inputs[0] if inputs else (None, 0)
    return count


def divides_by_a_constant(node: Any) -> bool:
    return node.name() in ("DivBackward0", "DivBackward1") and not any(each for each, _ in node.next_functions[1:])


def constant_divisor(node: Any) -> float | None:
    """What a node divides by, if that is one number and has no gradient."""
    divisor = _torch.saved_argument(node, "other") if divides_by_a_constant(node) else None
    return None if divisor is None or torch.as_tensor(divisor).ndim else float(divisor)
