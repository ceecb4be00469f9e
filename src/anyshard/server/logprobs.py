"""Log-probabilities, in the two shapes that OpenAI has for them."""

import codecs
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from anyshard.chat.grammars import Grammars
from anyshard.chat.tokenizer import Tokenizer
from anyshard.engine.scores import Score

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in, as JSON has no infinity


class Spellings:
    """What each token is in a text."""

    def __init__(self, tokenizer: Tokenizer, grammars: Grammars) -> None:
        self._tokenizer, self._grammars = tokenizer, grammars
        self.special_tokens = self._tokenizer.special_tokens
        self.bytes_of = functools.cache(self._find_bytes)

    def _find_bytes(self, token: int) -> bytes:
        if (text := self._tokenizer.text_of(token)) is not None:
            return text.encode()
        # It has a part of a character, or no text, as the spare rows of a model's table do.
        return self._grammars.bytes_of(token) if self._tokenizer.backend.decode([token]) else b""

    def name_of(self, token: int) -> str:
        """Its text, or escapes if it has only a part of a character."""
        data = self.bytes_of(token)
        try:
            return data.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


class Offsets:
    """Counts the characters of a text, token by token."""

    def __init__(self, start: int) -> None:
        self._characters, self._decoder = start, codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, data: bytes) -> int:
        """Returns the character at which these bytes start."""
        start = self._characters
        self._characters += len(self._decoder.decode(data))
        return start


def for_chat(scores: Sequence[Score], spellings: Spellings) -> dict[str, Any]:
    def entry(token: int, logprob: float) -> dict[str, Any]:
        data = list(spellings.bytes_of(token))
        return {"token": spellings.name_of(token), "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}

    content = [
        entry(score.token, score.logprob) | {"top_logprobs": list(itertools.starmap(entry, score.top.items()))}
        for score in scores
        if score.token not in spellings.special_tokens
    ]
    return {"content": content, "refusal": None}


def for_completion(
    first_token: int | None, scores: Sequence[Score], offsets: list[int], spellings: Spellings
) -> dict[str, Any]:
    """`first_token` starts an echoed prompt. It follows nothing, and so has no score."""
    unscored = [] if first_token is None else [first_token]
    blanks: list[Any] = [None] * len(unscored)
    return {
        "tokens": [spellings.name_of(token) for token in unscored + [score.token for score in scores]],
        "token_logprobs": blanks + [max(score.logprob, _LEAST_LOGPROB) for score in scores],
        "top_logprobs": blanks + [_top_by_name(score, spellings) for score in scores],
        "text_offset": offsets,
    }


def _top_by_name(score: Score, spellings: Spellings) -> dict[str, float]:
    by_name: dict[str, float] = {}
    for token, logprob in (*score.top.items(), (score.token, score.logprob)):
        by_name.setdefault(spellings.name_of(token), max(logprob, _LEAST_LOGPROB))  # of two spelt alike, the likelier
    return by_name
