"""Rules written as text, such as "... m k, ... k n -> ... m n".

There is one term for each tensor argument and each output. A word labels a dim, `_` keeps one whole, and dims
after the last word stay whole too. `...` stands for leading dims that broadcast. A term of an input that
starts with `~` broadcasts to its labels, as a bias does.
"""

import functools
import re
from collections.abc import Sequence
from typing import Any

from anyshard.layout import Shape
from anyshard.tensor.rules.call import Call, Slot, name_of
from anyshard.tensor.rules.sharding import KEEP_WHOLE, Label, Labels, Rule

Term = list[str]  # the words for one tensor


@functools.cache
def parse(text: str) -> tuple[list[Term], list[Term]]:
    """The terms of a rule's inputs and of its outputs. Raises if the text is not a valid rule."""
    sides = [[term.split() for term in side.split(",")] for side in text.split("->")]
    if len(sides) != 2 or not all(map(_is_valid, sides[0] + sides[1])):
        raise ValueError(f'expected a rule such as "... m k, k n -> ... m n", not {text!r}')
    inputs, outputs = sides
    if any("~" in term for term in outputs):
        raise ValueError(f"in {text!r}, an output has ~, which only an input can")
    input_words = {word for term in inputs for word in term}
    output_words = {word for term in outputs for word in term}
    if new := output_words - input_words - {"_"}:
        raise ValueError(f"in {text!r}, no input has the label {min(new)!r}: write _ for a new dim")
    return inputs, outputs


def _is_valid(term: Term) -> bool:
    if term[:1] in (["..."], ["~"]):
        term = term[1:]
    words = [word for word in term if word != "_"]
    return len(set(words)) == len(words) and all(re.fullmatch(r"\w+", word) for word in words)


def fits(text: str, call: Call) -> bool:
    """Whether each tensor has all the dims that its term names. If one lacks any, the words would label others."""
    terms = dict(zip(call.signature.tensors, parse(text)[0]))
    for slot, operand in call.operands.items():
        term = terms[name_of(slot)]
        if "~" not in term and len(term) - term.count("...") > operand.ndim:
            return False
    return True


def rule_from(text: str, call: Call, **options: Any) -> Rule:
    """The `Rule` that the text gives for this call. `options` are the rule's other fields."""
    input_terms, output_terms = parse(text)
    by_name = dict(zip(call.signature.tensors, input_terms))
    terms = {slot: by_name.get(name_of(slot), []) for slot in call.operands}

    batch_shapes: dict[Slot, Shape] = {}  # of the dims that `...` stands for
    for slot, term in terms.items():
        if term[:1] == ["..."]:
            operand = call.operands[slot]
            named_dims = len(term) - 1
            batch_shapes[slot] = operand.shape[: max(0, operand.ndim - named_dims)]
    batch = broadcast_shape(list(batch_shapes.values()))

    inputs: dict[Slot, Labels] = {}
    for slot, term in terms.items():
        labels = _labels_of(term, broadcast_labels(batch_shapes.get(slot, ()), batch))
        if term[:1] == ["~"]:
            # Broadcasting lines the tensor up with the last labels, and stretches its dims of size 1.
            shape = call.operands[slot].shape
            missing_dims = max(0, len(term) - 1 - len(shape))
            labels = [KEEP_WHOLE if size == 1 else label for label, size in zip(labels[1 + missing_dims :], shape)]
        inputs[slot] = labels
    return Rule(inputs, [_labels_of(term, range(len(batch))) for term in output_terms], **options)


def _labels_of(term: Term, batch: Labels) -> list[Label]:
    labels: list[Label] = []
    for word in term:
        if word == "...":
            labels += batch
        elif word == "_":
            labels.append(KEEP_WHOLE)
        else:
            labels.append(word)
    return labels


def broadcast_shape(shapes: Sequence[Shape]) -> Shape:
    """The shape that these broadcast to. If they do not, it still returns one, and leaves the error to the op."""
    result: list[int] = []
    for shape in shapes:
        result[:0] = [1] * (len(shape) - len(result))
        for dim, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                result[dim] = size
    return tuple(result)


def broadcast_labels(shape: Shape, target: Shape) -> list[int | None]:
    """Labels each dim with its position in `target`. A dim that broadcasting stretches gets KEEP_WHOLE."""
    first = len(target) - len(shape)
    return [KEEP_WHOLE if size == 1 and target[dim] != 1 else dim for dim, size in enumerate(shape, first)]
