"""Seeded fuzzing of the rules that users write: any text is either refused clearly, or means what einsum would."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import anyshard as ash
from anyshard.tensor.rules import registry
from tests.opinfo.validator import faults

SIZES = {"a": 1, "b": 2, "c": 3, "d": 4}
TOKENS = ["a", "b", "é", "_", "...", "~", ",", "->", "..", "-", "a.b", "0", "\n", ""]


def einsum(equation, x, y):
    return torch.einsum(equation, x, y).clone()


library = torch.library.Library("notation", "FRAGMENT")
library.define("einsum(str equation, Tensor x, Tensor y) -> Tensor")
library.impl("einsum", einsum, "CPU")
library.define("pair(Tensor x) -> (Tensor, Tensor)")
library.define("number(Tensor x) -> float")
ops = torch.ops.notation


@pytest.fixture(autouse=True, scope="module")
def forget_the_rules():
    with mock.patch.dict(registry._from_users):
        yield
    registry.sharding_function_of.cache_clear()


@given(st.text() | st.builds(str.join, st.sampled_from(["", " "]), st.lists(st.sampled_from(TOKENS), max_size=9)))
def test_any_text_is_taken_or_quoted_in_the_error(text):
    try:
        ash.register_rule(ops.einsum, text)
    except ValueError as error:
        assert repr(text) in str(error)
    else:
        assert text.count("->") == text.count(",") == 1


@st.composite
def products(draw):
    """A rule, and a call that it is true of."""
    words = st.lists(st.sampled_from(list(SIZES)), unique=True, max_size=3)
    terms = [draw(words), draw(words)]
    output = [word for word in draw(words) if word in terms[0] + terms[1]]
    batches = [draw(st.sampled_from([None, (), (3,), (1,), (2, 1), (2, 3)])) for _ in terms]
    generator = torch.Generator().manual_seed(0)
    x, y = (
        torch.randn([*(batch or ()), *(SIZES[word] for word in term)], generator=generator)
        for batch, term in zip(batches, terms)
    )
    terms = [term if batch is None else ["...", *term] for batch, term in zip(batches, terms)]
    output = output if batches == [None, None] else ["...", *output]
    text = f"{' '.join(terms[0])}, {' '.join(terms[1])} -> {' '.join(output)}"
    equation = text.replace(" ", "")
    if kept_whole := draw(st.sampled_from(["", *SIZES])):
        text = text.replace(kept_whole, "_")
    return text, {"equation": equation, "x": x, "y": y}


@given(products(), st.sampled_from([None, "sum"]))
@settings(max_examples=40)
def test_every_strategy_of_a_true_rule_gives_the_dense_result(product, reduce):
    text, arguments = product
    ash.register_rule(ops.einsum, text, reduce)
    assert not list(faults(ops.einsum.default, arguments))


def test_a_rule_is_not_used_for_a_tensor_that_lacks_some_of_its_dims():
    ash.register_rule(ops.einsum, "... m k, k n -> ... m n", "sum")
    assert not list(faults(ops.einsum.default, {"equation": "k,kn->n", "x": torch.ones(4), "y": torch.ones(4, 2)}))


@pytest.mark.parametrize(
    ("op", "text", "message"),
    [
        (ops.einsum, None, "expected a rule"),
        (ops.einsum, "~ m, m -> ~ m", "only an input"),
        (ops.einsum, "m, m -> m, m", "has 1 output"),
        (ops.pair, "m -> m", "has 2 output"),
        (ops.number, "m ->", "only tensors"),
        (einsum, "m, m -> m", "expected an op"),
    ],
)
def test_a_rule_that_does_not_suit_its_op(op, text, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ash.register_rule(op, text, "sum")
