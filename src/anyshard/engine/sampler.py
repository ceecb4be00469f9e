"""Chooses a request's tokens. Its random numbers depend on its seed and the token's position alone."""

import copy
import secrets
from array import array
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import xxhash
from torch import Tensor

from anyshard._kernels import kernel_set
from anyshard._native import sample
from anyshard.engine.options import Options
from anyshard.models.language_model import GenerationRules

_GREEDY_TEMPERATURE = 1e-5  # and any below it


class _Seen:
    """The different tokens of a sequence, and how often each is in its answer."""

    def __init__(self, prompt_length: int) -> None:
        self._prompt_length, self.length = prompt_length, 0
        self._places: dict[int, int] = {}
        self._ids, self._counts = array("q"), array("f")

    def extend(self, tokens: Sequence[int], vocabulary: int) -> None:
        """Takes the sequence's next tokens. Some models take ids that they cannot give, and those are left out."""
        for token in tokens:
            self.length += 1
            if token < vocabulary:
                if (place := self._places.setdefault(token, len(self._ids))) == len(self._ids):
                    self._ids.append(token)
                    self._counts.append(0)
                self._counts[place] += self.length > self._prompt_length

    def with_more(self, tokens: Sequence[int], vocabulary: int) -> "_Seen":
        other = copy.copy(self)
        other._places, other._ids, other._counts = self._places.copy(), self._ids[:], self._counts[:]
        other.extend(tokens, vocabulary)
        return other

    def ids_and_counts(self) -> tuple[Tensor, Tensor]:
        return torch.from_numpy(np.array(self._ids)), torch.from_numpy(np.array(self._counts))


class Sampler:
    def __init__(self, options: Options, rules: GenerationRules, prompt_length: int) -> None:
        self._options, self._rules, self._seen = options, rules, _Seen(prompt_length)
        self._seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self._repetition_penalty = options.repetition_penalty or rules.repetition_penalty
        self._biases: Tensor | None = None

    def choose(self, logits: Tensor, tokens: Sequence[int], guesses: Sequence[int] = ()) -> int | None:
        """The token that follows the request's own and any guesses, or None if the logits allow none."""
        options = self._options
        token = sample(
            kernel_set(),
            self._adjusted(logits, tokens, guesses),
            temperature=options.temperature if options.temperature > _GREEDY_TEMPERATURE else 0.0,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            draw=self._draw(len(tokens) + len(guesses)),
        )
        return None if token < 0 else token

    def _draw(self, position: int) -> float:
        bits = xxhash.xxh3_64_intdigest(position.to_bytes(8, "little") + self._seed.to_bytes(8, "little"))
        return (bits >> 11) / 2**53

    def _adjusted(self, logits: Tensor, tokens: Sequence[int], guesses: Sequence[int]) -> Tensor:
        """Applies the biases and penalties. Each operation on floats here has the same result on every CPU."""
        options, penalty = self._options, self._repetition_penalty
        if options.logit_bias:
            logits = logits + self._biases_like(logits, options.logit_bias)
        if penalty != 1 or options.presence_penalty or options.frequency_penalty:
            self._seen.extend(tokens[self._seen.length :], len(logits))
            ids, counts = (self._seen.with_more(guesses, len(logits)) if guesses else self._seen).ids_and_counts()
            scores = logits[ids]
            scores = torch.where(scores < 0, scores * penalty, scores / penalty)
            penalties = counts * options.frequency_penalty + options.presence_penalty
            logits = logits.index_put((ids,), scores - penalties * (counts > 0))
        for processor in self._rules.processors:
            logits = processor(_ids([*tokens, *guesses], logits)[None], logits[None])[0]
        return logits

    def _biases_like(self, logits: Tensor, biases: Mapping[int, float]) -> Tensor:
        if self._biases is None or len(self._biases) != len(logits):
            tokens = [token for token in biases if token < len(logits)]
            self._biases = torch.zeros_like(logits)
            self._biases[tokens] = logits.new_tensor([biases[token] for token in tokens])
        return self._biases


def _ids(tokens: Sequence[int], logits: Tensor) -> Tensor:
    """The tokens that have a logit. Some models take ids that they cannot give."""
    ids = torch.tensor(tokens, dtype=torch.int64, device="cpu")
    return ids[ids < len(logits)]
