"""Chooses a request's tokens. Its random numbers depend on its seed and the token's position alone."""

import secrets
from collections.abc import Mapping, Sequence

import torch
import xxhash
from torch import Tensor

from anyshard._kernels import kernel_set
from anyshard._native import sample
from anyshard.engine.options import Options
from anyshard.models.hf.language_model import GenerationRules

_GREEDY_TEMPERATURE = 1e-5  # and any below it


class Sampler:
    def __init__(self, options: Options, rules: GenerationRules, prompt_length: int) -> None:
        self._options, self._rules, self._prompt_length = options, rules, prompt_length
        self._seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self._repetition_penalty = options.repetition_penalty or rules.repetition_penalty
        self._biases: Tensor | None = None

    def choose(self, logits: Tensor, tokens: Sequence[int]) -> int | None:
        """The token that follows these, or None if the logits allow none."""
        options = self._options
        token = sample(
            kernel_set(),
            self._adjusted(logits, tokens),
            temperature=options.temperature if options.temperature > _GREEDY_TEMPERATURE else 0.0,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            draw=self._draw(len(tokens)),
        )
        return None if token < 0 else token

    def _draw(self, position: int) -> float:
        bits = xxhash.xxh3_64_intdigest(position.to_bytes(8, "little") + self._seed.to_bytes(8, "little"))
        return (bits >> 11) / 2**53

    def _adjusted(self, logits: Tensor, tokens: Sequence[int]) -> Tensor:
        """Applies the biases and penalties. Each operation on floats here has the same result on every CPU."""
        options, penalty = self._options, self._repetition_penalty
        if options.logit_bias:
            logits = logits + self._biases_like(logits, options.logit_bias)
        if penalty != 1:
            seen = _ids(tokens, logits).unique()
            scores = logits[seen]
            logits = logits.index_put((seen,), torch.where(scores < 0, scores * penalty, scores / penalty))
        if options.presence_penalty or options.frequency_penalty:
            seen, counts = _ids(tokens[self._prompt_length :], logits).unique(return_counts=True)
            penalties = counts.float() * options.frequency_penalty + options.presence_penalty
            logits = logits.index_put((seen,), logits[seen] - penalties)
        for processor in self._rules.processors:
            logits = processor(_ids(tokens, logits)[None], logits[None])[0]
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
