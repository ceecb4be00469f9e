"""Holds an answer to a grammar, through llguidance."""

import functools
import json
import math
import threading
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from torch import Tensor

MAX_SCHEMA_BYTES = 64 << 10
# Given free whitespace, a small model can write nothing else until its tokens run out.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_LIMITS = LLParserLimits(verbose_errors=False)
_KEPT_GRAMMARS = 16


def json_rule(schema: Mapping[str, Any]) -> str:
    """The JSON that fits a schema, as an expression of a Lark grammar."""
    text = json.dumps({**schema, "x-guidance": _JSON_STYLE}, ensure_ascii=False, separators=(",", ":"))
    return f"%json {text}"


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

    def mask(self, logits: Tensor) -> Tensor:
        """Rules out the tokens that cannot come next."""
        is_ruled_out = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: len(logits)] == 0
        self._check()
        return logits.masked_fill(torch.from_numpy(is_ruled_out), -math.inf)

    def add(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _check(self) -> None:
        if self._matcher.is_error():
            raise RuntimeError(f"the answer cannot be held to its schema: {self._matcher.get_error()}")


class Grammars:
    """Compiles grammars for one tokenizer, and keeps the latest. Any thread may use it."""

    def __init__(self, tokenizer: Any, vocabulary: int, end_tokens: Collection[int]) -> None:
        self._tokenizer, self._vocabulary, self._end_tokens = tokenizer, vocabulary, sorted(end_tokens)
        self._compile = functools.lru_cache(_KEPT_GRAMMARS)(self._compile_anew)
        self._lock = threading.Lock()

    def constraint(self, grammar: str) -> Constraint:
        """Raises ValueError if answers cannot be held to this grammar."""
        if len(grammar.encode()) > MAX_SCHEMA_BYTES:
            raise ValueError(f"a request's schemas may have {MAX_SCHEMA_BYTES:,} bytes, and these have more")
        with self._lock:
            return Constraint(self._compile(grammar).deep_copy())

    def bytes_of(self, token: int) -> bytes:
        """They may be a part of a character, for which a tokenizer has no text."""
        return self._tokens.decode_bytes([token])

    def _compile_anew(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._tokens, grammar, log_level=0, limits=_LIMITS)
        if matcher.is_error():
            raise ValueError(f"the schema cannot be used: {matcher.get_error().splitlines()[0]:.300}")
        return matcher

    @functools.cached_property
    def _tokens(self) -> LLTokenizer:
        from llguidance.hf import from_tokenizer  # which imports transformers

        try:
            return from_tokenizer(
                self._tokenizer, max(self._vocabulary, len(self._tokenizer)), self._end_tokens or None
            )
        except ValueError as error:
            raise ValueError(f"llguidance cannot read the model's tokenizer: {error}") from None
