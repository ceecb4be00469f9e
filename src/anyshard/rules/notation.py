"""Rules written as text, such as "... m k, ... k n -> ... m n".

There is one term for each tensor argument and each output. A word labels a dim, `_` keeps one whole, and dims
after the last word stay whole too. `...` stands for leading dims that broadcast. A term of an input that
starts with `~` broadcasts to its labels, as a bias does.
"""

import functools
import re
from collections.abc import Hashable, Sequence
from typing import Any

from anyshard.layout import Shape
from anyshard.rules.call import Call, Slot, name_of
from anyshard.rules.sharding import Labels, Rule

Terms = list[list[str]]


@functools.cache
def parse(text: str) -> tuple[Terms, Terms]:
    sides = [[term.split() for term in side.split(",")] for side in text.split("->")]
    terms = [term for side in sides for term in side]
    for term in terms:
        words = [word for word in term[term[:1] in (["..."], ["~"]) :] if word != "_"]
        if len(sides) != 2 or len(set(words)) < len(words) or not all(re.fullmatch(r"\w+", w) for w in words):
            raise ValueError(f'expected a rule such as "... m k, k n -> ... m n", not {text!r}')
    if new := {word for term in sides[1] for word in term} - {word for term in sides[0] for word in term} - {"_"}:
        raise ValueError(f"in {text!r}, no input has the label {min(new)!r}: write _ for a new dim")
    return sides[0], sides[1]


def rule_from(text: str, call: Call, **options: Any) -> Rule:
    input_terms, output_terms = parse(text)
    by_name = dict(zip(call.signature.tensors, input_terms))
    terms = {slot: by_name.get(name_of(slot), []) for slot in call.operands}
    batches = {
        slot: call.operands[slot].shape[: max(0, call.operands[slot].ndim - len(term) + 1)]
        for slot, term in terms.items()
        if term[:1] == ["..."]
    }
    batch = broadcast_shape(list(batches.values()))
    inputs: dict[Slot, Labels] = {
        slot: _words(term, broadcast_labels(batches.get(slot, ()), batch)) for slot, term in terms.items()
    }
    for slot, term in terms.items():
        if term[:1] == ["~"]:
            shape = call.operands[slot].shape
            labels = inputs[slot][1:][max(0, len(term) - 1 - len(shape)) :]
            inputs[slot] = [None if size == 1 else label for label, size in zip(labels, shape)]
    return Rule(inputs, [_words(term, range(len(batch))) for term in output_terms], **options)


def _words(term: list[str], batch: Labels) -> list[Hashable]:
    return [label for word in term for label in (batch if word == "..." else [None if word == "_" else word])]


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """As torch's, but for shapes that do not broadcast it returns something, and leaves the error to the op."""
    result: list[int] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                result[dim] = size
    return tuple(result)


def broadcast_labels(shape: Shape, whole: Shape) -> list[Hashable]:
    """Labels each dim with its position in `whole`, unless it is stretched to get there."""
    first = len(whole) - len(shape)
    return [None if size == 1 != whole[dim] else dim for dim, size in enumerate(shape, first)]
