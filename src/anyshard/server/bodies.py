"""The bodies of requests. A field that is not listed here is refused."""

import hashlib
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, model_validator

from anyshard.engine.options import MAX_TOP_LOGPROBS

MAX_CHOICES = 128
MAX_TOOLS = 128


class _Object(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_means_absent(cls, value: Any) -> Any:
        return {name: each for name, each in value.items() if each is not None} if isinstance(value, dict) else value


class StreamOptions(_Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False  # vLLM's name for usage in every chunk
    include_obfuscation: bool = False  # which has no effect


class Body(_Object):
    """What both routes take."""

    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    temperature: float = Field(1.0, ge=0, le=2)
    top_p: float = Field(1.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    # The engine checks these three.
    stop: Any = None
    logit_bias: Any = None
    response_format: Any = None
    # OpenAI lacks these, and vLLM and llama.cpp have them.
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    # Only requests that agree in all of these share the cache.
    cache_salt: str | None = None
    prompt_cache_key: Any = None
    safety_identifier: Any = None
    user: Any = None

    @property
    def answers(self) -> int:
        return self.n

    @property
    def cache_key(self) -> str:
        names = self.prompt_cache_key, self.safety_identifier, self.user
        return hashlib.sha256(repr(names).encode()).hexdigest()


class CompletionBody(Body):
    prompt: Any
    max_tokens: int = Field(16, ge=0)
    echo: bool = False
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    best_of: int | None = None
    suffix: Literal[""] = ""

    @model_validator(mode="after")
    def _keeps_every_answer(self) -> Self:
        if self.best_of not in (None, self.n):
            raise ValueError("best_of is not supported, unless it equals n")
        return self

    @property
    def prompts(self) -> list[Any]:
        """The body's one or several prompts. They have not been checked yet."""
        is_list = isinstance(self.prompt, list) and self.prompt and isinstance(self.prompt[0], (str, list))
        return self.prompt if is_list else [self.prompt]

    @property
    def answers(self) -> int:
        return len(self.prompts) * self.n


class Function(_Object):
    name: str = Field(min_length=1, max_length=256)
    description: str = ""
    parameters: dict[str, Any] = {"type": "object", "properties": {}, "additionalProperties": False}
    strict: bool = False


class Tool(_Object):
    type: Literal["function"]
    function: Function


class TemplateVariables(_Object):
    enable_thinking: bool | None = None


class ChatBody(Body):
    messages: list[Any] = Field(min_length=1)  # which the engine checks
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = Field([], fail_fast=True)
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    verbosity: Literal["medium"] = "medium"
    chat_template_kwargs: TemplateVariables = TemplateVariables()
    # None of these can change an answer.
    metadata: Any = None
    prediction: Any = None
    prompt_cache_options: Any = None
    prompt_cache_retention: Any = None
    service_tier: Any = None
    store: Any = None

    @model_validator(mode="after")
    def _has_one_length(self) -> Self:
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ValueError("max_tokens and max_completion_tokens differ: give one of them")
        return self
