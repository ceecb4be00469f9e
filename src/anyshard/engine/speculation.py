"""Guesses a request's next tokens, which a step then checks along with the last one.

A guess counts only if the sampler picks that very token, so guessing changes the speed and never the answer.
"""

import math
import sys
from collections.abc import Iterable, Sequence
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.nn import functional

from anyshard.engine.ranks import DRAFT_RUNNER, Ranks
from anyshard.engine.request import Request, Work
from anyshard.engine.runners import Piece
from anyshard.engine.scheduler import Scheduler

MAX_GUESSES = 15
# What one more row adds to the time of a step of one row.
_ROW_COST = 1 / 3
# By the length of a repeated run of tokens: how likely the next token is to repeat too, before a request shows better.
_FIRST_CHANCES = {2: 0.2, 3: 0.35, 4: 0.5, 6: 0.65, 10: 0.8, 20: 0.9}


class Chance:
    """How often guesses of one kind have been right, with more weight on the latest."""

    def __init__(self, first_estimate: float) -> None:
        self.value = first_estimate

    def record(self, is_right: bool) -> None:
        self.value += (is_right - self.value) / 8


def count_worth_guessing(chances: Iterable[float], guess_cost: float, requests: int) -> int:
    """How many guesses give the most tokens for their time. Each chance counts if the guesses before it are right."""
    # Requests share the pass over the weights, which leaves less for a guess to save.
    time = (1 + _ROW_COST * (requests - 1)) / requests
    tokens, reach, count = 1.0, 1.0, 0
    for chance in chances:
        reach *= chance
        if reach / guess_cost <= tokens / time:
            break
        tokens, time, count = tokens + reach, time + guess_cost, count + 1
    return count


class Guesser:
    """Guesses nothing."""

    def guess(self, batch: Sequence[Work], scheduler: Scheduler) -> None:
        """Fills in the guesses of a step that is about to run."""

    def learn(self, work: Work, right: int) -> None:
        """Runs after the step, once the request has its new tokens."""


class _History:
    """A request's tokens as a string, which Python searches quickly, and how its repeats have gone on."""

    def __init__(self) -> None:
        self._text = ""
        self._chances = {length: Chance(value) for length, value in _FIRST_CHANCES.items()}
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

    def chance_after(self, guesses: int) -> Chance:
        return self._chances[max(length for length in self._chances if length <= self.length + guesses)]


class NgramGuesser(Guesser):
    """Guesses that the last tokens go on as they did the time before."""

    def __init__(self) -> None:
        self._histories: WeakKeyDictionary[Request, _History] = WeakKeyDictionary()

    def guess(self, batch: Sequence[Work], scheduler: Scheduler) -> None:
        for work in batch:
            request = work.request
            if not request.is_decoding:
                continue
            if request not in self._histories:
                self._histories[request] = _History()
            history = self._histories[request]
            history.find_repeat(request.tokens)
            if history.length:
                following = request.tokens[history.end : history.end + MAX_GUESSES]
                chances = (history.chance_after(index).value for index in range(len(following)))
                count = count_worth_guessing(chances, _ROW_COST, len(batch))
                work.guesses = following[: scheduler.room_for_guesses(request, count)]

    def learn(self, work: Work, right: int) -> None:
        """Each new token shows whether the repeat went on, also if it was not worth guessing."""
        tokens, history = work.request.tokens, self._histories.get(work.request)
        if history is None or not history.length:
            return
        for index, token in enumerate(tokens[-right - 1 :]):
            history.chance_after(index).record(token == tokens[history.end + index])
        history.length = 0


class DraftGuesser(Guesser):
    """Asks a smaller model, which samples with the request's own random numbers. Its pages have the model's numbers."""

    def __init__(self, ranks: Ranks, vocabulary: int, draft_vocabulary: int, cost: float) -> None:
        """`cost` is the time of a draft's step, as a part of the model's."""
        self._ranks, self._cost = ranks, cost
        self._vocabulary, self._draft_vocabulary = vocabulary, draft_vocabulary
        self._chances: WeakKeyDictionary[Request, Chance] = WeakKeyDictionary()
        self._cached: WeakKeyDictionary[Work, int] = WeakKeyDictionary()  # the tokens that the draft has of its request

    def guess(self, batch: Sequence[Work], scheduler: Scheduler) -> None:
        wanted = {work.request: self._count_wanted(work, len(batch), scheduler) for work in batch}
        for work in batch:  # an earlier step that is still under way has brought the draft up to this one's start
            self._cached[work] = work.start if work.start > work.request.cached else work.request.complete
        going_on = list(batch)
        while going_on:
            pieces = [self._next_piece(work, gives_logits=wanted[work.request] > 0) for work in going_on]
            going_on = [work for work in going_on if wanted[work.request]]
            for work, logits in zip(going_on, self._ranks.run(DRAFT_RUNNER, pieces)):
                token = self._choose(work, logits)
                if token is None:
                    wanted[work.request] = 0
                else:
                    work.guesses.append(token)
            going_on = [work for work in going_on if len(work.guesses) < wanted[work.request]]

    def _choose(self, work: Work, logits: Tensor) -> int | None:
        as_wide_as_the_models = functional.pad(logits, (0, self._vocabulary - len(logits)), value=-math.inf)
        try:
            return work.request.sampler.choose(as_wide_as_the_models, work.request.tokens, work.guesses)
        except Exception:  # the model's own logits will meet the same error, which then fails this request alone
            return None

    def _count_wanted(self, work: Work, requests: int, scheduler: Scheduler) -> int:
        if not work.request.is_decoding:
            return 0
        chance = self._chances.setdefault(work.request, Chance(0.7))
        count = count_worth_guessing([chance.value] * MAX_GUESSES, _ROW_COST + self._cost, requests)
        # One guess at least, or a request whose guesses have been wrong could never show that they are right again.
        return scheduler.room_for_guesses(work.request, max(1, count))

    def _next_piece(self, work: Work, gives_logits: bool) -> Piece:
        request, start = work.request, self._cached[work]
        self._cached[work] = work.start + work.count + len(work.guesses)
        tokens = request.tokens[start : work.start + work.count] + work.guesses[max(0, start - len(request.tokens)) :]
        known = [min(token, self._draft_vocabulary - 1) for token in tokens]  # the model's table may have more padding
        return Piece(request.id, known, start, [page.number for page in request.pages], int(gives_logits), False)

    def learn(self, work: Work, right: int) -> None:
        request = work.request
        request.draft_lag = max(0, request.cached - self._cached[work])
        for index in range(min(right + 1, len(work.guesses))):
            self._chances[request].record(index < right)
