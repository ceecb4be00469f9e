"""One prompt and its answer so far, inside the engine."""

import time
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from anyshard.engine.messages import Answer, FinishReason, Prompt, Timing, Update
from anyshard.engine.pages import Page
from anyshard.engine.sampler import Sampler, logprob_of
from anyshard.engine.text import AnswerText
from anyshard.models.hf.language_model import GenerationRules


class Request:
    def __init__(self, prompt: Prompt, rules: GenerationRules, tokenizer: Any, longest: int) -> None:
        """`longest` is the most tokens that a prompt and its answer can have."""
        options = prompt.options
        self.id, self.streams = prompt.id, prompt.streams
        self.tokens, self.prompt_length = list(prompt.tokens), len(prompt.tokens)
        self.max_length = min(longest, self.prompt_length + options.max_new_tokens)
        self.sampler = Sampler(options, rules, self.prompt_length)
        self.outcome: FinishReason | Exception | None = None

        # The scheduler keeps these.
        self.pages: list[Page] = []
        self.kept_pages = 0  # how many of them are in the tree of prefixes
        self.cached = 0  # how many of the tokens are in them
        self.draft_lag = 0  # how many of those a draft model's cache lacks
        self.is_long = False  # whether they were computed with the rotary frequencies for long sequences
        self.reused: int | None = None

        self._end_tokens = frozenset() if options.ignore_eos else rules.end_tokens
        self._text = AnswerText(tokenizer, options.stop or (), () if options.ignore_eos else rules.stop_strings)
        self._logprobs: list[float] | None = [] if options.logprobs else None
        self._arrived = self._first_token_time = time.perf_counter()

    @property
    def is_decoding(self) -> bool:
        return self.cached == len(self.tokens) - 1

    @property
    def complete(self) -> int:
        """How many tokens the model and any draft have both cached. Other requests can reuse only those."""
        return self.cached - self.draft_lag

    def advance(self, logits: Sequence[Tensor], guesses: Sequence[int]) -> int:
        """Chooses tokens for as long as those are the guesses, after which the later logits were computed.

        Returns how many guesses were right.
        """
        for index, row in enumerate(logits):
            self._append(row)
            if self.outcome or index == len(guesses) or self.tokens[-1] != guesses[index]:
                return index
        return 0

    def _append(self, logits: Tensor) -> None:
        token = self.sampler.choose(logits, self.tokens)
        if token is None:
            self.outcome = RuntimeError(f"the model's logits after {len(self.tokens)} tokens are not finite numbers")
            return
        if len(self.tokens) == self.prompt_length:
            self._first_token_time = time.perf_counter()
        self.tokens.append(token)
        if self._logprobs is not None:
            self._logprobs.append(logprob_of(token, logits))
        if token not in self._end_tokens:
            self._text.add(token)
        if token in self._end_tokens or self._text.has_stopped:
            self.outcome = "stop"
        elif len(self.tokens) == self.max_length:
            self.outcome = "length"

    def update(self) -> Update | None:
        """What the client has yet to hear, if anything."""
        if isinstance(self.outcome, Exception):
            return Update(self.id, "", self.outcome)
        if self.outcome is None:
            piece = self._text.take() if self.streams else ""
            return Update(self.id, piece) if piece else None
        self._text.finish()
        reason = "stop" if self._text.has_stopped else self.outcome
        new_tokens = self.tokens[self.prompt_length :]
        answer = Answer(self._text.text, new_tokens, self._logprobs, reason, self.prompt_length, self.reused or 0)
        timing = Timing(self._first_token_time - self._arrived, time.perf_counter() - self._first_token_time)
        return Update(self.id, self._text.take(), answer, timing)
