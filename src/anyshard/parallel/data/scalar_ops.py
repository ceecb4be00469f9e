"""Tells which nodes of autograd's graph only put a loss together from its terms."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.parallel.data.means import divides_by_a_constant, is_noted, reduction_of

# Nodes, by `op_of`. The last three are linear wherever they pass a value on, as when they guard against NaN.
_ELEMENTWISE = {
    "Add",
    "Sub",
    "Rsub",
    "Neg",
    "Mul",
    "Div",
    "ToCopy",
    "Clone",
    "Alias",
    "NanToNum",
    "Where",
    "MaskedFill",
}
_ARRANGING = {"Stack", "Cat", "View", "Unsqueeze", "Squeeze", "Select", "Sum", "Mean"}
MAX_DEPTH = 8  # of ops between a stack of scalars and their sum, or of functions around a mean

Output = tuple[Any, int]  # a node, and which of its op's outputs


def op_of(node: Any) -> str | None:
    """The node's name without "Backward" and the number. None if it is not aten's."""
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return None if is_custom else node.name().rstrip("0123456789").removesuffix("Backward")


def inputs_of(node: Any) -> list[Output]:
    return [(child, output) for child, output in node.next_functions if child is not None]


def gradients_of_inputs(node: Any, gradient: Tensor) -> Iterator[tuple[int, Output, Tensor]]:
    """Runs the node of an op that has one output. Yields each input's position, source and gradient."""
    gradients = node(gradient)
    gradients = gradients if isinstance(gradients, tuple) else (gradients,)
    for index, ((child, output), each) in enumerate(zip(node.next_functions, gradients)):
        if child is not None:
            yield index, (child, output), each.sum_to_size(_torch.output_shape(child, output))


def combines_scalars(node: Any, depth: int = 0) -> bool:
    """Whether a node is linear, and its inputs are scalars or have been put together from scalars."""
    op, inputs = op_of(node), inputs_of(node)
    if (op not in _ELEMENTWISE and op not in _ARRANGING) or depth > MAX_DEPTH:
        return False
    if (op == "Mul" and len(inputs) > 1) or (op == "Div" and not divides_by_a_constant(node)):
        return False
    if is_noted(node) and getattr(reduction_of(node), "op", None) not in ("mean", "sum"):  # one of torch's losses
        return False
    own_shape = _torch.output_shape(node)
    for child, output in inputs:
        shape = _torch.output_shape(child, output)
        if shape and not combines_scalars(child, depth + 1):
            return False
        # As in `loss.mean()` and `zeros(1) + loss`. But a rank's only row may be a scalar too, or be multiplied by one.
        changes_nothing = (op in ("Sum", "Mean") and not shape) or (op in _ELEMENTWISE and shape != own_shape)
        if changes_nothing and not (set(own_shape) <= {1} and _comes_from_a_loss(child)):
            return False
    return True


def _comes_from_a_loss(node: Any) -> bool:
    waiting, seen = [node], {node}
    while waiting:
        node = waiting.pop()
        if is_noted(node) or op_of(node) is None:
            return True
        new = {child for child, _ in scalars_below(node)} - seen
        seen |= new
        waiting += new
    return False


def scalars_below(node: Any) -> list[Output]:
    """The scalars that a node takes, also in a stack, or in a stack that has been multiplied by weights."""
    found = []
    for child, output in inputs_of(node):
        if not _torch.output_shape(child, output):
            found.append((child, output))
        elif _holds_scalars(child):
            found += scalars_below(child)
    return found


def slopes_below(node: Any, gradient: Tensor) -> dict[Output, float]:
    """The gradients of a node's `scalars_below`. It has none if the node cannot be run alone."""
    slopes: dict[Output, float] = {}
    if op_of(node) is not None and _torch.count_outputs(node) == 1:
        for _, source, each in gradients_of_inputs(node, gradient):
            if not each.ndim:
                slopes[source] = float(each.real)
            elif _holds_scalars(source[0]):
                slopes |= slopes_below(source[0], each)
    return slopes


def _holds_scalars(node: Any) -> bool:
    return _is_stack(node) or (op_of(node) in _ELEMENTWISE and any(_is_stack(each) for each, _ in inputs_of(node)))


def _is_stack(node: Any) -> bool:
    return op_of(node) == "Stack" and len(_torch.output_shape(node)) == 1
