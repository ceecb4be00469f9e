"""Speculative decoding: proposes a request's next tokens, which a step then verifies along with the last one.

A draft token is accepted only if the sampler picks that very token, so this changes the speed and never the answer.
"""

import math
import sys
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from anyshard.backends.protocol import SequenceInput
from anyshard.engine.executor import Executor
from anyshard.engine.request import Request, Work
from anyshard.engine.scheduler import Scheduler

MAX_DRAFT_TOKENS = 15
# What one more row adds to the time of a step of one row.
_ROW_COST = 1 / 3
# By the length of a repeated run of tokens: how likely the next token is to repeat too, before a request shows better.
_FIRST_CHANCES = {2: 0.2, 3: 0.35, 4: 0.5, 6: 0.65, 10: 0.8, 20: 0.9}


class AcceptanceRate:
    """How often draft tokens of one kind have been accepted, with more weight on the latest."""

    def __init__(self, first_estimate: float) -> None:
        self.value = first_estimate

    def record(self, is_accepted: bool) -> None:
        self.value += (is_accepted - self.value) / 8


def count_worth_proposing(chances: Iterable[float], token_cost: float, requests: int) -> int:
    """How many draft tokens gain most for their time. Each chance counts if those before it are accepted."""
    # Requests share the pass over the weights, which leaves less for a draft token to save.
    time = (1 + _ROW_COST * (requests - 1)) / requests
    tokens, reach, count = 1.0, 1.0, 0
    for chance in chances:
        reach *= chance
        if reach / token_cost <= tokens / time:
            break
        tokens, time, count = tokens + reach, time + token_cost, count + 1
    return count


class Proposer:
    """Proposes nothing."""

    def propose(self, batch: Sequence[Work], scheduler: Scheduler) -> None:
        """Fills in the draft tokens of a step that is about to run."""

    def learn(self, work: Work, accepted: int) -> None:
        """Runs after the step, once the request has its new tokens."""


class _History:
    """A request's tokens as a string, which Python searches quickly, and how its repeats have gone on."""

    def __init__(self) -> None:
        self._text = ""
        self._chances = {length: AcceptanceRate(value) for length, value in _FIRST_CHANCES.items()}
        self.length = self.end = 0  # of the repeat: an earlier run that is the same as the last tokens

    def find_repeat(self, tokens: Sequence[int]) -> None:
        """Finds the longest repeat, and the latest of that length. Its length is 0 if there is none."""
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        self.length = 0
        for length in self._chances:
            start = self._text.rfind(self._text[-length:], 0, -1) if length < len(self._text) else -1
            if start < 0:
                break
            self.length, self.end = length, start + length

    def chance_after(self, count: int) -> AcceptanceRate:
        return self._chances[max(length for length in self._chances if length <= self.length + count)]


class NgramProposer(Proposer):
    """Proposes that the last tokens go on as they did the time before."""

    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Request, _History] = WeakKeyDictionary()

    def propose(self, batch: Sequence[Work], scheduler: Scheduler) -> None:
        for work in batch:
            request = work.request
            if not request.is_decoding:
                continue
            if request not in self._histories:
                self._histories[request] = _History()
            history = self._histories[request]
            history.find_repeat(request.tokens)
            if history.length:
                following = request.tokens[history.end : history.end + MAX_DRAFT_TOKENS]
                chances = (history.chance_after(index).value for index in range(len(following)))
                count = count_worth_proposing(chances, _ROW_COST, len(batch))
                work.draft_tokens = following[: scheduler.room_for_draft_tokens(request, count)]

    def learn(self, work: Work, accepted: int) -> None:
        """Each new token shows whether the repeat went on, also if it was not worth proposing."""
        tokens, history = work.request.tokens, self._histories.get(work.request)
        if history is None or not history.length:
            return
        for index, token in enumerate(tokens[-accepted - 1 :]):
            history.chance_after(index).record(token == tokens[history.end + index])
        history.length = 0


class DraftModelProposer(Proposer):
    """Asks a smaller model, which samples with the request's own random numbers. Its pages have the model's numbers."""

    def __init__(self, executor: Executor) -> None:
        self._executor, self._cost = executor, executor.info.draft_cost
        self._vocabulary, self._draft_vocabulary = executor.info.vocabulary, executor.info.draft_vocabulary
        self._chances: WeakKeyDictionary[Request, AcceptanceRate] = WeakKeyDictionary()
        self._cached: WeakKeyDictionary[Work, int] = WeakKeyDictionary()  # the tokens that the draft has of its request

    def propose(self, batch: Sequence[Work], scheduler: Scheduler) -> None:
        wanted = {work.request: self._count_wanted(work, len(batch), scheduler) for work in batch}
        for work in batch:  # an earlier step that is still under way has brought the draft up to this one's start
            self._cached[work] = work.start if work.start > work.request.cached else work.request.complete
        going_on = list(batch)
        while going_on:
            sequences = [self._next_input(work, gives_logits=wanted[work.request] > 0) for work in going_on]
            going_on = [work for work in going_on if wanted[work.request]]
            for work, logits in zip(going_on, self._executor.run_draft(sequences)):
                token = self._choose(work, logits)
                if token is None:
                    wanted[work.request] = 0
                else:
                    work.draft_tokens.append(token)
            going_on = [work for work in going_on if len(work.draft_tokens) < wanted[work.request]]

    def _choose(self, work: Work, logits: np.ndarray) -> int | None:
        as_wide_as_the_models = np.full(self._vocabulary, -math.inf, np.float32)
        as_wide_as_the_models[: len(logits)] = logits[: self._vocabulary]
        try:
            return work.request.sampler.choose(as_wide_as_the_models, work.request.tokens, work.draft_tokens)
        except Exception:  # the model's own logits will meet the same error, which then fails this request alone
            return None

    def _count_wanted(self, work: Work, requests: int, scheduler: Scheduler) -> int:
        if not work.request.is_decoding:
            return 0
        chance = self._chances.setdefault(work.request, AcceptanceRate(0.7))
        count = count_worth_proposing([chance.value] * MAX_DRAFT_TOKENS, _ROW_COST + self._cost, requests)
        # One at least, or a request whose draft tokens have been rejected could never show that they are right again.
        return scheduler.room_for_draft_tokens(work.request, max(1, count))

    def _next_input(self, work: Work, gives_logits: bool) -> SequenceInput:
        request, start = work.request, self._cached[work]
        self._cached[work] = work.start + work.count + len(work.draft_tokens)
        tokens = (
            request.tokens[start : work.start + work.count] + work.draft_tokens[max(0, start - len(request.tokens)) :]
        )
        known = [min(token, self._draft_vocabulary - 1) for token in tokens]  # the model's table may have more padding
        return SequenceInput(
            request.id, known, start, [page.number for page in request.pages], int(gives_logits), False
        )

    def learn(self, work: Work, accepted: int) -> None:
        request = work.request
        request.draft_lag = max(0, request.cached - self._cached[work])
        for index in range(min(accepted + 1, len(work.draft_tokens))):
            self._chances[request].record(index < accepted)
