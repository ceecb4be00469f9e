"""Reads a loss as a sum of terms, and finds what each is a mean of.

It walks autograd's graph from the loss, through additions and constant factors, to the ops that reduce tensors.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.parallel.data.collectives import is_all_gather
from anyshard.parallel.data.forward_pass import ForwardPass, forward_pass_of
from anyshard.parallel.data.reductions import reduction_of
from anyshard.parallel.data.weights import DIVIDED_SUM, ROWS, SHARED, SUM, Term

# Autograd's nodes, by their names without "Backward" and the number.
_ELEMENTWISE = {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "ToCopy", "Clone", "Alias"}
_ARRANGING = {"Stack", "Cat", "View", "Unsqueeze", "Squeeze", "Select", "Sum", "Mean"}
_MAX_DEPTH = 8  # of ops between a stack of scalars and their sum


class Edge(NamedTuple):
    """Where a term's gradient can be scaled: as it leaves `parent` for one of its inputs, or else at a root."""

    parent: Any
    position: int
    reduction: Any = None  # the node that it leads to, if that is a mean or a sum


@dataclass
class _Part:
    """A node's output, on the way from the loss to the terms."""

    node: Any
    output: int
    gradient: Tensor | None  # of the loss, with respect to it
    edges: list[Edge] = field(default_factory=list)
    division: Any = None  # the nearest node above that divides it by a constant
    inside: ForwardPass | None = None  # the one that has computed it


def find_terms(roots: Sequence[Any], gradients: Sequence[Tensor | None]) -> list[tuple[Term, list[Edge]]]:
    """The terms of the loss whose gradient edges are `roots`, in the order in which they were computed."""
    tops = [
        _Part(root.node, root.output_nr, gradient, [Edge(None, index)])
        for index, (root, gradient) in enumerate(zip(roots, gradients))
    ]
    with torch.no_grad():
        return _terms_of(tops)


def _terms_of(tops: list[_Part]) -> list[tuple[Term, list[Edge]]]:
    parts = sorted(_addends(tops), key=lambda part: _torch.sequence_number(part.node))
    terms = [_term_of(part) for part in parts]
    if any(term.kind == SUM for term in terms):  # a plain `sum()` beside a summed loss is no mean either
        for index, part in enumerate(parts):
            if terms[index].kind == ROWS and _op(part.node) == "Sum":
                terms[index] = terms[index]._replace(kind=SUM)
    merged: dict[object, tuple[Term, list[Edge]]] = {}
    for index, (term, part) in enumerate(zip(terms, parts)):
        if reduction_of(part.node):
            part.edges = [edge._replace(reduction=part.node) for edge in part.edges]
        # Sums that share a division are chunks of one mean.
        key = (part.division or index) if term.kind == DIVIDED_SUM else index
        if key in merged:
            first, edges = merged[key]
            value = None if first.value is None or term.value is None else first.value + term.value
            merged[key] = first._replace(value=value), edges + part.edges
        else:
            merged[key] = term, part.edges
    return list(merged.values())


def _addends(tops: list[_Part]) -> Iterator[_Part]:
    """Follows the linear ops on scalars, the latest first, so that each has its whole gradient when its turn comes."""
    waiting: dict[tuple[Any, int], _Part] = {}
    order: list[tuple[int, int, tuple[Any, int]]] = []

    def reach(part: _Part) -> None:
        key = part.node, part.output
        if known := waiting.get(key):
            known.edges += part.edges
            known.gradient = None if known.gradient is None or part.gradient is None else known.gradient + part.gradient
        else:
            waiting[key] = part
            is_leaf = not part.node.next_functions
            heapq.heappush(order, (0 if is_leaf else -_torch.sequence_number(part.node), id(part), key))

    for top in tops:
        reach(top)
    while order:
        part = waiting.pop(heapq.heappop(order)[-1])
        node = part.node
        part.inside = forward_pass_of(node) or part.inside
        if part.gradient is None or not _combines_scalars(node):
            yield part
            continue
        gradients, division = node(part.gradient), node if _op(node) == "Div" else part.division
        gradients = gradients if isinstance(gradients, tuple) else (gradients,)
        for index, ((child, output), gradient) in enumerate(zip(node.next_functions, gradients)):
            if child is not None:
                reach(_Part(child, output, gradient, [Edge(node, index)], division, part.inside))


def _op(node: Any) -> str | None:
    """None for a node that is not aten's."""
    is_custom = isinstance(node, torch.autograd.function.BackwardCFunction)
    return None if is_custom else node.name().rstrip("0123456789").removesuffix("Backward")


def _inputs(node: Any) -> list[tuple[Any, int]]:
    return [(child, output) for child, output in node.next_functions if child is not None]


def _combines_scalars(node: Any, depth: int = 0) -> bool:
    """Whether a node is linear, and its inputs are scalars or have been put together from scalars."""
    op = _op(node)
    if (op not in _ELEMENTWISE and op not in _ARRANGING) or depth > _MAX_DEPTH:
        return False
    inputs = _inputs(node)
    if (op == "Mul" and len(inputs) > 1) or (op == "Div" and any(child for child, _ in node.next_functions[1:])):
        return False
    shapes = [_torch.output_shape(*each) for each in inputs]
    if op in _ELEMENTWISE and any(shape != _torch.output_shape(node) for shape in shapes):
        return False
    if op in ("Sum", "Mean") and shapes == [()]:  # of one row that has been squeezed, where other ranks have several
        return False
    return all(not shape or _combines_scalars(child, depth + 1) for (child, _), shape in zip(inputs, shapes))


def _term_of(part: _Part) -> Term:
    node = part.node
    if part.gradient is None or _torch.output_shape(node, part.output):
        return Term(ROWS)
    factor, reduction = float(part.gradient.real), reduction_of(node)
    if reduction is None:
        return _term_within(part)._replace(factor=factor, value=None)
    value = None if reduction.value is None else factor * float(reduction.value.real)
    if reduction.divisor is not None:
        # A factor of 0 is how a rank with no batch of its own takes part under DDP.
        return Term(reduction.op, float(reduction.divisor) if factor else 0.0, factor, value, _single_row(part))
    divisor = _divisor_within(node)
    if part.division is not None or divisor is not None:
        scale = abs(factor / (1 if divisor is None else divisor or math.nan))
        return Term(DIVIDED_SUM, 1 / scale if scale > 0 else 0.0, factor, value, _single_row(part))
    return Term(_uncounted_kind(part) if reduction.op == "sum" else SUM, 0.0, factor, value)


def _divisor_within(node: Any) -> float | None:
    """The `n` of `(x / n).sum()`."""
    inner = node.next_functions[0][0]
    if _op(node) != "Sum" or _op(inner) != "Div" or any(child for child, _ in inner.next_functions[1:]):
        return None
    divisor = _torch.saved_argument(inner, "other")
    return None if divisor is None or torch.as_tensor(divisor).ndim else float(divisor)


def _term_within(part: _Part) -> Term:
    """A function of a mean, such as its product with a learned weight, has that mean's count."""
    if _op(part.node) is None and part.inside and (labels := part.inside.count_labels()) is not None:
        return Term("labels", labels)  # a compiled or fused loss hides its ops
    scalars = [
        replace(
            part, node=child, output=output, gradient=torch.ones_like(_torch.zeros_for_output(child)), division=None
        )
        for child, output in _inputs(part.node)
        if output == 0 and not _torch.output_shape(child)
    ]
    counted = (_term_of(each) for each in _addends(scalars) if reduction_of(each.node))
    return next((term for term in counted if term.kind not in (ROWS, SHARED, SUM)), None) or Term(_uncounted_kind(part))


def _uncounted_kind(part: _Part) -> str:
    """A term is shared if it comes from gathered rows alone, or from them and parameters outside any forward pass."""
    queue, seen, has_leaves = deque([part.node]), set(), False
    while queue:
        node = queue.popleft()
        if node is not part.node and forward_pass_of(node) not in (None, part.inside):
            return ROWS
        if not is_all_gather(node):
            has_leaves |= not node.next_functions
            if has_leaves and part.inside:
                return ROWS
            new = [child for child, _ in _inputs(node) if child not in seen]
            seen.update(new)
            queue += new
    return SHARED


def _single_row(part: _Part) -> str | None:
    """If a mean sees one row of the batch, as in a loop over samples, this names the row."""
    node, output, forward, picked = part.node, 0, part.inside, None
    while (inputs := _inputs(node)) and forward is part.inside:
        if not picked and _op(node) in ("Select", "Unbind") and _torch.saved_argument(node, "dim") == 0:
            picked = f"{_torch.sequence_number(node)} {output}", _torch.output_shape(*inputs[0])[0]
        node, output = inputs[0]
        forward = forward_pass_of(node) or forward
    if forward is not None and picked and picked[1] == forward.rows:
        return picked[0]
    return str(id(forward)) if forward is not None and forward.rows == 1 else None
