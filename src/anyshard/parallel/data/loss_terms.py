"""Reads a loss as a sum of terms, and finds what each is a mean of.

It walks autograd's graph from the loss, through additions and constant factors, to the ops that reduce tensors.
"""

import heapq
import math
import warnings
from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.parallel.data.forward_pass import ForwardPass, forward_pass_of
from anyshard.parallel.data.gathered_rows import is_all_gather
from anyshard.parallel.data.loss_weights import DIVIDED_SUM, ROWS, SHARED, SUM, Slope, Term
from anyshard.parallel.data.means import constant_divisor, reduction_of
from anyshard.parallel.data.scalar_ops import (
    MAX_DEPTH,
    combines_scalars,
    gradients_of_inputs,
    inputs_of,
    op_of,
    scalars_below,
    slopes_below,
)

# The ops of a penalty on parameters, as opposed to a model's layers. None is the gathering of sharded ones.
_PENALTY_OPS = {None, "Add", "Sub", "Mul", "Pow", "Abs", "Sum", "MseLoss", "View", "Cat", "ToCopy"}
_SCALING = ("Mul", "Div", "Mean")
_OWN_CALL = "call"  # names a row that has had a forward pass to itself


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
    shrunk_by: frozenset[float] = frozenset()  # what the ops above divide it by, rounded


def find_terms(roots: Sequence[Any], gradients: Sequence[Tensor | None]) -> list[tuple[Term, list[Edge]]]:
    """The terms of the loss whose gradient edges are `roots`, in the order in which they were computed."""
    tops = [
        _Part(root.node, root.output_nr, gradient, [Edge(None, index)])
        for index, (root, gradient) in enumerate(zip(roots, gradients))
    ]
    with torch.no_grad():
        return _terms_of(tops)


def _terms_of(tops: list[_Part]) -> list[tuple[Term, list[Edge]]]:
    parts = _in_order(_addends(tops))
    terms = [_term_of(part) for part in parts]
    of_kind = Counter(term.kind for term in terms)
    for index, (term, part) in enumerate(zip(terms, parts)):
        # Several forward passes of one row are a loop over samples only if their losses are averaged.
        if term.row and term.row.startswith(_OWN_CALL) and of_kind[term.kind] not in (1, *part.shrunk_by):
            terms[index] = term._replace(row=None)
    if any(term.kind == SUM for term in terms):  # a plain `sum()` beside a summed loss is no mean either
        for index, part in enumerate(parts):
            if terms[index].kind == ROWS and op_of(part.node) == "Sum":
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


def _in_order(parts: Iterator[_Part]) -> list[_Part]:
    return sorted(parts, key=lambda part: _torch.sequence_number(part.node))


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
        if part.gradient is None or not combines_scalars(node):
            yield part
            continue
        division = node if op_of(node) == "Div" else part.division
        for index, (child, output), gradient in gradients_of_inputs(node, part.gradient):
            shrunk_by = part.shrunk_by | _ratio(part.gradient, gradient) if op_of(node) in _SCALING else part.shrunk_by
            reach(_Part(child, output, gradient, [Edge(node, index)], division, part.inside, shrunk_by))


def _ratio(before: Tensor, after: Tensor) -> set[float]:
    return {round(float((before.flatten()[0] / after.flatten()[0]).real), 2)}


def _term_of(part: _Part, depth: int = 0) -> Term:
    node = part.node
    if part.gradient is None or _torch.output_shape(node, part.output):
        return Term(ROWS)
    factor, reduction = float(part.gradient.real), reduction_of(node)
    within = _term_within(part, depth) if reduction is None or reduction.op in ("mean", "sum") else Term(ROWS)
    if _is_counted(within):
        return within._replace(factor=factor, value=None)
    if reduction is None:
        _warn_if_hidden(part)
        return within._replace(kind=SHARED if _is_shared(part) else ROWS, factor=factor)
    value = None if reduction.value is None else factor * float(reduction.value.real)
    if reduction.divisor is not None:
        # A factor of 0 is how a rank with no batch of its own takes part under DDP.
        return Term(reduction.op, float(reduction.divisor) if factor else 0.0, factor, value, _single_row(part))
    divisor = constant_divisor(node.next_functions[0][0]) if op_of(node) == "Sum" else None  # of `(x / n).sum()`
    if part.division is not None or divisor is not None:
        scale = abs(factor / (1 if divisor is None else divisor or math.nan))
        is_empty = (
            value == 0 and part.division is not None and constant_divisor(part.division) == 1
        )  # by `n.clamp(min=1)`
        return Term(DIVIDED_SUM, 1 / scale if scale > 0 and not is_empty else 0.0, factor, value, _single_row(part))
    kind = SHARED if _is_shared(part) else ROWS if reduction.op == "sum" else SUM
    return Term(kind, 0.0, factor, value, _single_row(part))


def _warn_if_hidden(part: _Part) -> None:
    is_hidden = part.node.name() in ("CompiledFunctionBackward", "CheckpointFunctionBackward")
    if is_hidden and (part.inside is None or part.inside.weight is None):
        warnings.warn(
            "this loss comes out of compiled code or a reentrant checkpoint, so it is taken for a mean over the rows. "
            "Compute it outside, or call model.backward(loss, weight=...) with the number of items it is a mean of",
            stacklevel=1,
        )


def _term_within(part: _Part, depth: int) -> Term:
    """A function of means, such as their product with a learned weight, has their count. Others are of kind ROWS."""
    if op_of(part.node) is None and part.inside and (labels := part.inside.count_labels()) is not None:
        return Term("labels", labels)  # a compiled or fused loss hides its ops
    below = {
        child: [
            _term_of(each, depth + 1)
            for each in _in_order(_addends([_Part(child, 0, _ones_for(child), inside=part.inside)]))
        ]
        for child, output in (scalars_below(part.node) if depth < MAX_DEPTH else ())
        if output == 0
    }
    terms = [term for each in below.values() for term in each]
    counted = [term for term in terms if _is_counted(term)]
    rows = {term.row for term in counted or terms} - {None}
    if len(rows) > 1:  # a loop over samples is a mean over rows
        return Term(ROWS)
    slopes = [*_slopes(part.node, below), *(slope for term in terms for slope in term.slopes)]
    if not counted:
        return Term(ROWS, row=next(iter(rows), None), slopes=slopes)
    other_counts = [*counted[0].other_counts, *(term.count for term in counted[1:])]
    return counted[0]._replace(other_counts=other_counts, slopes=slopes)


def _is_counted(term: Term) -> bool:
    return term.kind not in (ROWS, SHARED, SUM)


def _slopes(node: Any, below: dict[Any, list[Term]]) -> Iterator[Slope]:
    """A node's derivatives by those of its scalars that come from means or sums."""
    derivatives = slopes_below(node, _ones_for(node)) if below else {}
    for child, terms in below.items():
        values = [term.value for term in terms if term.value is not None]
        values += [value for term in terms for value, _ in term.slopes]
        if (child, 0) in derivatives and (values or any(map(_is_counted, terms))):
            yield sum(values) if values else math.nan, derivatives[child, 0]


def _ones_for(node: Any) -> Tensor:
    return torch.ones_like(_torch.zeros_for_output(node))


def _is_shared(part: _Part) -> bool:
    """Whether a term comes from gathered rows and parameters alone, and so is the same on all ranks."""
    queue, seen, has_leaves, has_layers = deque([part.node]), set(), False, False
    while queue:
        node = queue.popleft()
        if node is not part.node and forward_pass_of(node) not in (None, part.inside):
            return False
        if is_all_gather(node):
            continue
        # Within a forward pass nothing marks the rows, which are in the graph only as constants.
        has_leaves |= not node.next_functions
        has_layers |= bool(node.next_functions) and op_of(node) not in _PENALTY_OPS
        if part.inside and has_leaves and has_layers:
            return False
        new = [child for child, _ in inputs_of(node) if child not in seen]
        seen.update(new)
        queue += new
    return True


def _single_row(part: _Part) -> str | None:
    """If a mean sees one row of the batch, as in a loop over samples, this names the row."""
    node, output, forward, picked = part.node, 0, part.inside, None
    while (inputs := inputs_of(node)) and forward is part.inside:
        if not picked and op_of(node) in ("Select", "Unbind") and _torch.saved_argument(node, "dim") == 0:
            picked = f"{_torch.sequence_number(node)} {output}", _torch.output_shape(*inputs[0])[0]
        node, output = inputs[0]
        forward = forward_pass_of(node) or forward
    if forward is not None and picked and picked[1] == forward.rows:
        return picked[0]
    return f"{_OWN_CALL} {id(forward)}" if forward is not None and forward.rows == 1 else None
