"""Chooses a request's tokens. Its random numbers depend on its seed and the token's position alone."""

import copy
import functools
import secrets
from array import array
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import xxhash

from anyshard._kernels import serial_kernels
from anyshard._native import sample
from anyshard.engine.options import Options
from anyshard.spec.model_spec import GenerationRules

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

    def ids_and_counts(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self._ids), np.array(self._counts)


class Sampler:
    def __init__(self, options: Options, rules: GenerationRules, prompt_length: int) -> None:
        self._options, self._rules, self._seen = options, rules, _Seen(prompt_length)
        self._seed = secrets.randbits(64) if options.seed is None else options.seed % 2**64
        self._repetition_penalty = options.repetition_penalty or rules.repetition_penalty
        self._biases: np.ndarray | None = None

    def choose(self, logits: np.ndarray, tokens: Sequence[int], draft_tokens: Sequence[int] = ()) -> int | None:
        """The token that follows the request's own and any draft tokens, or None if the logits allow none."""
        options = self._options
        token = sample(
            serial_kernels(),
            self._adjusted(logits, tokens, draft_tokens),
            temperature=options.temperature if options.temperature > _GREEDY_TEMPERATURE else 0.0,
            top_k=options.top_k,
            top_p=options.top_p,
            min_p=options.min_p,
            draw=self._draw(len(tokens) + len(draft_tokens)),
        )
        return None if token < 0 else token

    def _draw(self, position: int) -> float:
        bits = xxhash.xxh3_64_intdigest(position.to_bytes(8, "little") + self._seed.to_bytes(8, "little"))
        return (bits >> 11) / 2**53

    @np.errstate(all="ignore")
    def _adjusted(self, logits: np.ndarray, tokens: Sequence[int], draft_tokens: Sequence[int]) -> np.ndarray:
        """Applies the biases and penalties. Each operation on floats here has the same result on every CPU."""
        options, rules, penalty = self._options, self._rules, self._repetition_penalty
        if options.logit_bias:
            if self._biases is None:
                self._biases = _dense(options.logit_bias.items(), len(logits))
            logits = logits + self._biases
        if penalty != 1 or options.presence_penalty or options.frequency_penalty:
            self._seen.extend(tokens[self._seen.length :], len(logits))
            ids, counts = (
                self._seen.with_more(draft_tokens, len(logits)) if draft_tokens else self._seen
            ).ids_and_counts()
            scores, logits = logits[ids], logits.copy()
            scores = np.where(scores < 0, scores * penalty, scores / penalty)
            logits[ids] = scores - (counts * options.frequency_penalty + options.presence_penalty) * (counts > 0)
        if rules.sequence_biases or rules.banned_sequences or rules.no_repeat_ngram_size:
            history = np.array([*tokens, *draft_tokens])
            logits = logits + _dense(_rule_biases(rules, history[history < len(logits)]), len(logits))
        return logits


def _dense(biases: Iterable[tuple[int, float]], vocabulary: int) -> np.ndarray:
    """Some models take ids that they cannot give, and those are left out."""
    dense = np.zeros(vocabulary, np.float32)
    for token, bias in biases:
        if token < vocabulary:
            dense[token] += np.float32(bias)
    return dense


def _rule_biases(rules: GenerationRules, history: np.ndarray) -> Iterator[tuple[int, float]]:
    """What the generation config adds to the logits of the next token."""
    for length, by_start in _sequences_by_length(rules).items():
        if length <= max(1, len(history)):
            yield from by_start.get(tuple(history[len(history) - length + 1 :].tolist()), ())
    if 0 < (size := rules.no_repeat_ngram_size) <= len(history):
        ngrams = np.lib.stride_tricks.sliding_window_view(history, size)
        repeats = ngrams[(ngrams[:, :-1] == history[len(history) - size + 1 :]).all(1), -1]
        yield from ((token, -np.inf) for token in set(repeats.tolist()))


@functools.lru_cache(8)
def _sequences_by_length(rules: GenerationRules) -> dict[int, dict[tuple[int, ...], list[tuple[int, float]]]]:
    """The last token and the bias of each, by the tokens before."""
    found: dict[int, dict[tuple[int, ...], list[tuple[int, float]]]] = {}
    for sequence, bias in (*dict(rules.sequence_biases).items(), *((each, -np.inf) for each in rules.banned_sequences)):
        found.setdefault(len(sequence), {}).setdefault(sequence[:-1], []).append((sequence[-1], bias))
    return found
