"""Holds an answer to a grammar, through llguidance."""

import functools
import json
import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from anyshard.chat.grammar_trial import LIMITS, try_grammar
from anyshard.chat.tokenizer import Tokenizer

# Given free whitespace, a small model can write nothing else until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_KEPT_GRAMMARS = 16


def json_rule(schema: Mapping[str, Any]) -> str:
    """The JSON that fits a schema, as an expression of a Lark grammar."""
    text = json.dumps({**schema, "x-guidance": _JSON_STYLE}, ensure_ascii=False, separators=(",", ":"))
    json.loads(text, parse_int=_require_exact)
    return f"%json {text}"


def _require_exact(digits: str) -> None:
    """llguidance keeps numbers as floats, and would hold an answer to the rounded one."""
    if abs(int(digits)) > 2**53:
        raise ValueError(f"a schema's integers may be up to 2**53 in size, and {digits:.40} is larger")


def grammar_of(response_format: Mapping[str, Any] | None) -> str | None:
    """The grammar of an option that `Options` has checked, or None for any text."""
    if response_format is None or response_format["type"] == "text":
        return None
    is_any_object = response_format["type"] == "json_object"
    schema = {"type": "object"} if is_any_object else response_format["json_schema"]["schema"]
    return f"start: {json_rule(schema)}"


class Constraint:
    """How far one answer has come in its grammar."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher

    @property
    def is_complete(self) -> bool:
        return self._matcher.is_stopped()

    def mask(self, logits: np.ndarray) -> np.ndarray:
        """Rules out the tokens that cannot come next."""
        is_ruled_out = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)] == 0
        self._check()
        return np.where(is_ruled_out, -math.inf, logits)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise RuntimeError(f"the schema is too complex here, or nothing fits it: {cause}")


class Grammars:
    """Compiles grammars for one tokenizer, and keeps the latest."""

    def __init__(self, tokenizer: Tokenizer | None, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, sorted(end_tokens)
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(self._compile_anew)

    def check(self, grammar: str) -> None:
        """Raises ValueError if answers cannot be held to this grammar."""
        try_grammar(grammar)
        self.bytes_of(0)  # which raises for a tokenizer that llguidance cannot read

    def constraint(self, grammar: str) -> Constraint:
        """Starts an answer in a grammar that has passed `check`."""
        return Constraint(self._compile(grammar).deep_copy())

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes, even if they are only a part of a character, for which a tokenizer has no text."""
        return self._tokens.decode_bytes([token])

    def _compile_anew(self, grammar: str) -> LLMatcher:
        return LLMatcher(self._tokens, grammar, log_level=0, limits=LIMITS)

    @functools.cached_property
    def _tokens(self) -> LLTokenizer:
        tokenizer = self._tokenizer
        try:
            if tokenizer is None or tokenizer.settings.is_in_python:
                raise ValueError("it has no tokenizer.json")
            size = max(self._vocabulary, tokenizer.backend.get_vocab_size())
            return LLTokenizer(tokenizer.backend.to_str(), size, self._end_tokens or tokenizer.settings.end_token)
        except ValueError as error:
            raise ValueError(f"llguidance cannot read the model's tokenizer: {error}") from None
