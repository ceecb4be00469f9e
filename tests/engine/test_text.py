"""An answer's text, token by token."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from anyshard.engine.speculation import count_worth_guessing
from anyshard.engine.text import AnswerText

LETTERS = "ab é€🙂"


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, "ab", "aba"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("ab", "a")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


TOKENIZER = byte_tokenizer()


def pieces_of(tokens, stop=()):
    answer, pieces = AnswerText(TOKENIZER, stop, ()), []
    for token in tokens:
        if not answer.has_stopped:
            answer.add(token)
            pieces.append(answer.take())
    answer.finish()
    return [*pieces, answer.take()], answer.text


@given(st.text(LETTERS, max_size=20), st.text(LETTERS, min_size=1, max_size=3))
def test_streamed_text_is_the_text_before_the_stop_string(text, stop):
    pieces, whole = pieces_of(TOKENIZER.encode(text), [stop])
    assert "".join(pieces) == whole == text.partition(stop)[0]


@given(st.lists(st.integers(0, 257), max_size=12))
def test_any_bytes_give_the_tokenizers_own_text(tokens):
    assert "".join(pieces_of(tokens)[0]) == TOKENIZER.decode(tokens)


@pytest.mark.parametrize(("chance", "requests", "fewest", "most"), [(0.2, 1, 0, 0), (0.99, 1, 10, 15), (0.8, 32, 0, 0)])
def test_guessing_is_kept_for_where_it_pays(chance, requests, fewest, most):
    assert fewest <= count_worth_guessing([chance] * 15, 1 / 3, requests) <= most
