"""What a client and an engine say to each other."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from anyshard.engine.options import Options
from anyshard.engine.scores import Score

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(frozen=True)
class Answer:
    """The model's answer to one prompt."""

    text: str
    tokens: list[int]  # with the end token, or with those of the stop string
    logprobs: list[float] | None  # of each token, under the model's own logits, if they were asked for
    finish_reason: FinishReason
    prompt_tokens: int
    reused_tokens: int  # of the prompt's, how many were in the cache already
    # These too are None unless they were asked for. The prompt's start at its second token.
    top_logprobs: list[dict[int, float]] | None = None
    prompt_logprobs: list[float] | None = None
    prompt_top_logprobs: list[dict[int, float]] | None = None


class Prompt(NamedTuple):
    id: int
    tokens: list[int]
    options: Options
    streams: bool  # whether its text is wanted as it comes
    grammar: str | None = None  # in llguidance's Lark syntax
    shows_special_tokens: bool = False  # in its text, for a parser that looks for them
    message_starts: Sequence[int] = ()  # the places of the tokens at which a message's text starts
    cache_key: str = ""  # only prompts with the same key, and the same salt, share the cache


class Cancel(NamedTuple):
    id: int


# A list of prompts starts them together, and None stops the engine.
Command = list[Prompt] | Cancel | None


class Timing(NamedTuple):
    """Seconds from a request's arrival to its first token, and from then to its last."""

    prompt: float
    answer: float


class Update(NamedTuple):
    """More text for a request. The last one has the outcome."""

    id: int
    text: str
    outcome: Answer | Exception | None = None
    timing: Timing | None = None
    length: int = 0  # how many tokens the answer has so far
    scores: Sequence[Score] = ()  # of its tokens since the last update
    prompt_scores: Sequence[Score] = ()  # all of them, in the first update
