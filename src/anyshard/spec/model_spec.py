"""A whole model: what it computes, and what an engine must know of its text."""

from typing import Any

from anyshard.spec.blocks import Block
from anyshard.spec.components import Data, Embedding, Linear, Norm

SPEC_VERSION = 1


class Rope(Data, frozen=True, kw_only=True):
    """Turns the two halves of as much of each head as its frequencies cover."""

    name: str  # of the buffer in which transformers keeps them
    frequencies: list[float]
    scale: float


class LongRope(Data, frozen=True, kw_only=True):
    """A sequence of more than `after` tokens has these for all its tokens, as in Phi-3."""

    after: int
    ropes: list[Rope]


class OutputLayer(Data, frozen=True, kw_only=True):
    linear: Linear
    divisor: float = 1.0
    softcap: float = 0.0


class ModelSpec(Data, frozen=True, kw_only=True):
    """x = input_scale * tokens(ids) + positions, then the layers, and then softcap(output(final_norm(x)) / divisor)."""

    tokens: Embedding
    positions: Embedding | None = None
    input_scale: float = 1.0
    ropes: list[Rope]
    long_rope: LongRope | None = None
    layers: list[list[Block]]
    final_norm: Norm
    output: OutputLayer | None = None  # without one, the model gives its last hidden states

    @property
    def hidden_size(self) -> int:
        return self.final_norm.weight.shape[0]


class GenerationRules(Data, frozen=True, kw_only=True):
    """What a model's generation config and tokenizer ask of every answer, however it is sampled."""

    end_tokens: frozenset[int] = frozenset()
    stop_strings: tuple[str, ...] = ()
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    sequence_biases: tuple[tuple[tuple[int, ...], float], ...] = ()  # each is added to its last token's logit
    banned_sequences: tuple[tuple[int, ...], ...] = ()


class TokenizerSettings(Data, frozen=True, kw_only=True):
    """What transformers knows of a tokenizer beyond its tokenizer.json."""

    chat_template: str | dict[str, str] | None
    response_template: dict[str, Any] | None
    named_tokens: dict[str, Any]  # such as `bos_token`, for the chat template
    added_tokens: dict[int, str]
    special_ids: frozenset[int]
    end_token: int | None
    unknown_token: int | None  # unless it also starts or ends a text
    splits_special_tokens: bool
    is_in_python: bool  # then it has no tokenizer.json, and only transformers can run it


class TextMetadata(Data, frozen=True, kw_only=True):
    """What is known of a causal language model before its weights are read, whichever back end runs it."""

    vocabulary: int
    context_length: int
    rules: GenerationRules
    tokenizer: TokenizerSettings | None
