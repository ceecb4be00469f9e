"""One prompt and its answer so far, inside the engine."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from anyshard.chat.detokenizer import AnswerText
from anyshard.chat.grammars import Constraint, Grammars
from anyshard.chat.tokenizer import Tokenizer
from anyshard.engine.commands import Answer, FinishReason, Prompt, Timing, Update
from anyshard.engine.pages import Page
from anyshard.engine.sampler import Sampler
from anyshard.engine.scores import Score, score_of
from anyshard.spec.model_spec import GenerationRules


@dataclass(eq=False)
class Work:
    """A request's part in one step: its next tokens that are not cached, and draft tokens that may follow."""

    request: "Request"
    start: int
    count: int
    draft_tokens: list[int] = field(default_factory=list)

    @property
    def outputs(self) -> int:
        """How many of its last tokens and draft tokens must give logits."""
        return max(0, self.start + self.count - max(self.start, self.request.first_output)) + len(self.draft_tokens)

    @property
    def is_wanted(self) -> bool:
        """False if its request has ended, or lost its pages, since it was scheduled."""
        return self in self.request.under_way


class Request:
    def __init__(
        self,
        prompt: Prompt,
        call: int,
        rules: GenerationRules,
        tokenizer: Tokenizer | None,
        grammars: Grammars,
        longest: int,
    ) -> None:
        """Prompts that were given together have one `call`. A prompt and its answer can have `longest` tokens."""
        options = self._options = prompt.options
        self.id, self.call, self.streams = prompt.id, call, prompt.streams
        self.cache_key = prompt.cache_key, options.cache_salt
        self._cuts = {*prompt.message_starts, len(prompt.tokens)}
        self.tokens, self.prompt_length = list(prompt.tokens), len(prompt.tokens)
        self.max_length = min(longest, self.prompt_length + options.max_new_tokens)
        self.sampler = Sampler(options, rules, self.prompt_length)
        self.outcome: FinishReason | Exception | None = None

        # The scheduler keeps these.
        self.pages: list[Page] = []
        self.kept_pages = 0  # how many of them are in the tree of prefixes
        self.cached = 0  # how many of the tokens are in them
        self.under_way: list[Work] = []  # its parts of the steps that have been scheduled and have not ended
        self.draft_lag = 0  # how many of the cached tokens a draft model's cache lacks
        self.is_long = False  # whether they were computed with the RoPE frequencies for long sequences
        self.reused: int | None = None  # how many of the prompt's tokens were cached when it first started

        self._end_tokens = frozenset() if options.ignore_eos else rules.end_tokens
        endings = () if options.ignore_eos else rules.stop_strings
        self._text = AnswerText(tokenizer, options.stop or (), endings, prompt.shows_special_tokens)
        self._grammar, self._grammars = prompt.grammar, grammars
        self._prompt_scores: list[Score] = []
        self._scores: list[Score] = []
        self._reported_scores: int | None = None  # None until the first update
        self._arrived = self._first_token_time = time.perf_counter()

    @cached_property
    def _constraint(self) -> Constraint | None:
        """It is made for the first token, so that a request that waits holds none."""
        return None if self._grammar is None else self._grammars.constraint(self._grammar)

    @property
    def is_decoding(self) -> bool:
        """Whether only its last token is left to run."""
        return self.cached == len(self.tokens) - 1

    @property
    def scheduled(self) -> int:
        """How many of the tokens are cached, or will be by the steps under way."""
        return self.cached + sum(work.count for work in self.under_way)

    @property
    def is_scoring_prompt(self) -> bool:
        return self._options.prompt_logprobs and len(self._prompt_scores) < self.prompt_length - 1

    @property
    def first_output(self) -> int:
        """The place of the first token whose logits are still wanted. Only those before it can be reused."""
        return len(self._prompt_scores) if self.is_scoring_prompt else len(self.tokens) - 1

    @property
    def complete(self) -> int:
        """How many tokens the model and any draft have both cached. Other requests can reuse only those."""
        return self.cached - self.draft_lag

    def can_cut_at(self, place: int) -> bool:
        """Whether a later prompt may reuse just the tokens before this place. Whoever knows a salt may reuse any."""
        return self._options.cache_salt is not None or place in self._cuts

    def advance(self, logits: np.ndarray, draft_tokens: Sequence[int]) -> int:
        """Takes the logits from `first_output` on. It chooses tokens for as long as those are the draft tokens.

        Returns how many of them were accepted.
        """
        accepted = 0
        for row in logits:
            if self.is_scoring_prompt:
                following = self.tokens[self.first_output + 1]
                self._prompt_scores.append(score_of(following, row, self._options.top_logprobs))
                continue
            self._append(row)
            if self.outcome or accepted == len(draft_tokens) or self.tokens[-1] != draft_tokens[accepted]:
                break
            accepted += 1
        return accepted

    def _append(self, logits: np.ndarray) -> None:
        if len(self.tokens) == self.prompt_length:
            self._first_token_time = time.perf_counter()
        if len(self.tokens) == self.max_length:  # only the prompt's scores were wanted
            self.outcome = "length"
            return
        constraint = self._constraint
        token = self.sampler.choose(constraint.mask(logits) if constraint else logits, self.tokens)
        if token is None:
            fault = "leave no token that is allowed" if np.isfinite(logits).all() else "are not finite numbers"
            self.outcome = RuntimeError(f"the model's logits after {len(self.tokens)} tokens {fault}")
            return
        self.tokens.append(token)
        if self._options.logprobs:
            self._scores.append(score_of(token, logits, self._options.top_logprobs))
        if constraint:
            constraint.add(token)
        if token not in self._end_tokens:
            self._text.add(token)
        if token in self._end_tokens or self._text.has_stopped or (constraint and constraint.is_complete):
            self.outcome = "stop"
        elif len(self.tokens) == self.max_length:
            self.outcome = "length"

    def update(self) -> Update | None:
        """What the client has yet to hear, if anything."""
        if isinstance(self.outcome, Exception):
            return Update(self.id, "", self.outcome)
        if self.outcome is None:
            piece = self._text.take() if self.streams else ""
            return self._update_with(piece) if piece else None
        self._text.finish()
        answer = self._answer("stop" if self._text.has_stopped else self.outcome)
        timing = Timing(self._first_token_time - self._arrived, time.perf_counter() - self._first_token_time)
        return self._update_with(self._text.take())._replace(outcome=answer, timing=timing)

    def _update_with(self, text: str) -> Update:
        prompt_scores = self._prompt_scores if self._reported_scores is None else ()
        scores, self._reported_scores = self._scores[self._reported_scores :], len(self._scores)
        length = len(self.tokens) - self.prompt_length
        return Update(self.id, text, length=length, scores=scores, prompt_scores=prompt_scores)

    def _answer(self, reason: FinishReason) -> Answer:
        logprobs, top_logprobs = self._columns(self._scores, self._options.logprobs)
        prompt_logprobs, prompt_top_logprobs = self._columns(self._prompt_scores, self._options.prompt_logprobs)
        return Answer(
            text=self._text.text,
            tokens=self.tokens[self.prompt_length :],
            logprobs=logprobs,
            finish_reason=reason,
            prompt_tokens=self.prompt_length,
            reused_tokens=self.reused or 0,
            top_logprobs=top_logprobs,
            prompt_logprobs=prompt_logprobs,
            prompt_top_logprobs=prompt_top_logprobs,
        )

    def _columns(
        self, scores: list[Score], is_wanted: bool
    ) -> tuple[list[float] | None, list[dict[int, float]] | None]:
        """The scores as an `Answer` has them: their log-probabilities, and their likeliest tokens."""
        if not is_wanted:
            return None, None
        return [each.logprob for each in scores], [each.top for each in scores] if self._options.top_logprobs else None
