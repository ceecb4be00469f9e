"""How one prompt is answered."""

import json
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

MAX_STOP_STRINGS = 256
MAX_TOP_LOGPROBS = 20
_MAX_BIAS = 100


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keyword arguments of `LLM.generate`. They are checked, and replaced by plain copies, as they are made."""

    max_new_tokens: int = 256
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    repetition_penalty: float | None = None  # None takes that of the model's generation config
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    response_format: Mapping[str, Any] | None = None
    logprobs: bool = False
    prompt_logprobs: bool = False
    top_logprobs: int = 0
    ignore_eos: bool = False
    cache_salt: str | None = None

    def __post_init__(self) -> None:
        for name in ("logprobs", "prompt_logprobs", "ignore_eos"):
            self._require_boolean(name)
        self._require_integer("max_new_tokens", 0 if self.prompt_logprobs else 1)
        self._require_integer("top_k", 0)
        if self.seed is not None:
            self._require_integer("seed", -(2**63))
        if self.cache_salt is not None and not (isinstance(self.cache_salt, str) and self.cache_salt):
            raise ValueError(f"cache_salt must be a string that is not empty, not {self.cache_salt!r:.80}")
        self._require_number("temperature", 0, 1e30)
        self._require_number("top_p", 0, 1)
        self._require_number("min_p", 0, 1)
        if self.repetition_penalty is not None:
            self._require_number("repetition_penalty", 1e-3, 1e3)
        self._require_number("presence_penalty", -1e3, 1e3)
        self._require_number("frequency_penalty", -1e3, 1e3)
        self._require_integer("top_logprobs", 0)
        if self.top_logprobs > MAX_TOP_LOGPROBS:
            raise ValueError(f"top_logprobs is {self.top_logprobs}, and the limit is {MAX_TOP_LOGPROBS}")
        if self.top_logprobs and not (self.logprobs or self.prompt_logprobs):
            raise ValueError("top_logprobs needs logprobs to be true")
        if self.seed == -1:  # as in llama.cpp and vLLM
            vars(self)["seed"] = None
        vars(self)["stop"] = _checked_stop_strings(self.stop)
        if self.logit_bias is not None:
            vars(self)["logit_bias"] = _checked_biases(self.logit_bias)
        if self.response_format is not None:
            vars(self)["response_format"] = _checked_format(self.response_format)

    @staticmethod
    def from_keywords(keywords: dict[str, Any]) -> "Options":
        if unknown := [name for name in keywords if name not in OPTION_NAMES]:
            raise TypeError(f"there is no option named {unknown[0]!r}: choose from {', '.join(OPTION_NAMES)}")
        return Options(**keywords)

    def _require_boolean(self, name: str) -> None:
        value = getattr(self, name)
        if getattr(value, "ndim", 0) or value not in (False, True):
            raise ValueError(f"{name} must be True or False, not {value!r}")

    def _require_integer(self, name: str, least: int) -> None:
        value = getattr(self, name)
        if isinstance(value, float) and value.is_integer():  # as tables write whole numbers
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) < 2**63:
            limits = f"of at least {least} that fits 64 bits" if least >= 0 else "that fits 64 bits"
            raise ValueError(f"{name} must be a whole number {limits}, not {value!r}")
        vars(self)[name] = int(value)

    def _require_number(self, name: str, least: float, most: float) -> None:
        vars(self)[name] = _checked_number(name, getattr(self, name), least, most)


OPTION_NAMES = [each.name for each in fields(Options)]


def _checked_number(name: str, value: Any, least: float, most: float) -> float:
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not least <= (value if is_number else math.nan) <= most:
        raise ValueError(f"{name} must be a number from {least:g} to {most:g}, not {value!r}")
    return float(value)


def _checked_stop_strings(stop: object) -> tuple[str, ...]:
    strings = () if stop is None else (stop,) if isinstance(stop, str) else stop
    if not isinstance(strings, (list, tuple)) or not all(isinstance(each, str) and each for each in strings):
        raise ValueError(f"stop must be a string that is not empty, or a list of such strings, not {stop!r}")
    if len(strings) > MAX_STOP_STRINGS:
        raise ValueError(f"stop has {len(strings)} strings, and the limit is {MAX_STOP_STRINGS}")
    return tuple(strings)


def _checked_biases(biases: object) -> dict[int, float]:
    """An id may be given as a string, as a key in JSON must be."""
    if not isinstance(biases, Mapping) or not all(str(token).isdecimal() for token in biases):
        raise ValueError(f"logit_bias must map ids of tokens to numbers, not {biases!r:.80}")
    return {int(token): _checked_number("logit_bias", bias, -_MAX_BIAS, _MAX_BIAS) for token, bias in biases.items()}


def _checked_format(response_format: object) -> dict[str, Any]:
    try:
        copy = json.loads(json.dumps(response_format, allow_nan=False))
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"response_format is not JSON: {error}") from None
    match copy:
        case {"type": "text" | "json_object", **rest} if all(value is None for value in rest.values()):
            return copy
        case {"type": "json_schema", "json_schema": {"schema": dict()}}:
            return copy
    raise ValueError(
        'response_format must be {"type": "text"}, {"type": "json_object"}, '
        'or {"type": "json_schema", "json_schema": {"schema": {...}}}'
    )
