"""What a client and an engine say to each other. They may be in different processes."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from anyshard.engine.options import Options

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


class EngineInfo(NamedTuple):
    """What a client must know of a loaded model."""

    vocabulary: int
    context_length: int
    cache_tokens: int  # how many fit the cache's budget
    weight_bytes: int  # of the first rank
    kernel: str  # for people to read


class Prompt(NamedTuple):
    id: int
    tokens: list[int]
    options: Options
    streams: bool  # whether its text is wanted as it comes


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
