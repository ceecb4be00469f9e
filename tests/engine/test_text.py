"""An answer's text, token by token."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import ByT5Tokenizer, PreTrainedTokenizerFast

from anyshard.chat.detokenizer import AnswerText
from anyshard.engine.speculation import count_worth_proposing
from tests.tiny import own_tokenizer

WORDS = st.text("ab é€🙂\ufffd", min_size=1, max_size=3)
STRINGS = st.lists(WORDS, max_size=3)


def byte_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    vocabulary = {token: index for index, token in enumerate([*alphabet, "ab", "aba"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("a", "b"), ("ab", "a")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def sentencepiece_tokenizer():
    """As Llama 2's, it falls back on bytes, and drops the space that starts a text."""
    tokens = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "ab"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a"), ("a", "b")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


TOKENIZER = byte_tokenizer()


def pieces_of(tokens, stop=(), endings=(), tokenizer=TOKENIZER):
    answer, pieces = AnswerText(own_tokenizer(tokenizer), stop, endings), []
    for token in tokens:
        if not answer.has_stopped:
            answer.add(token)
            pieces.append(answer.take())
    answer.finish()
    return [*pieces, answer.take()], answer.text


def text_until(text, stop, endings):
    """Reads a character at a time."""
    for end in range(len(text) + 1):
        if found := [each for each in stop if text[:end].endswith(each)]:
            return text[: end - max(map(len, found))]
        if text[:end].endswith(tuple(endings)):
            return text[:end]
    return text


@given(st.sampled_from([TOKENIZER, sentencepiece_tokenizer()]), st.lists(WORDS, max_size=8), STRINGS, STRINGS)
@example(TOKENIZER, ["aba"], ["aba", "b"], [])
def test_streamed_text_ends_at_the_first_stop_string_however_it_falls_into_tokens(tokenizer, words, stop, endings):
    tokens = [token for word in words for token in tokenizer.encode(word)]
    pieces, whole = pieces_of(tokens, stop, endings, tokenizer)
    assert "".join(pieces) == whole == text_until("".join(words), stop, endings)


@given(st.lists(st.integers(0, 257), max_size=12))
def test_any_bytes_give_the_tokenizers_own_text(tokens):
    assert "".join(pieces_of(tokens)[0]) == TOKENIZER.decode(tokens)


def test_a_bad_byte_after_a_good_character_loses_no_text():
    tokenizer = sentencepiece_tokenizer()
    assert pieces_of([0xC3, 0xA9, 0xFF, *tokenizer.encode("ab")], tokenizer=tokenizer)[1] == "é\ufffdab"


def test_a_tokenizer_that_is_written_in_python():
    tokenizer = ByT5Tokenizer()
    assert "".join(pieces_of(tokenizer.encode("Köln 🙂"), tokenizer=tokenizer)[0]) == "Köln 🙂"


@pytest.mark.parametrize("token", [TOKENIZER.encode("é")[1], 10**6], ids=["half a character", "no text"])
def test_a_run_of_tokens_that_complete_no_text_is_not_kept(token):
    answer = AnswerText(own_tokenizer(TOKENIZER), (), ())
    for _ in range(5000):
        answer.add(token)
        assert len(answer._detokenizer._pending) < 64
    answer.finish()
    assert answer.text == TOKENIZER.decode([token] * 5000)


@pytest.mark.parametrize(("chance", "requests", "fewest", "most"), [(0.2, 1, 0, 0), (0.99, 1, 10, 15), (0.8, 32, 0, 0)])
def test_speculation_is_kept_for_where_it_pays(chance, requests, fewest, most):
    assert fewest <= count_worth_proposing([chance] * 15, 1 / 3, requests) <= most
