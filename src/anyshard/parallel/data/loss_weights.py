"""Gives each term of each rank's loss its weight: its share of the items that the term is a mean of.

Every rank works this out from the same reports, so all come to the same weights, or raise the same error.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

# Some kinds of terms.
ROWS = "rows"  # taken for a mean over the rank's rows
SHARED = "shared"  # the same on all ranks, so that any weights that add up to 1 are right
SUM = "sum"
DIVIDED_SUM = "divided sum"  # a mean that is written out
_GIVEN = "given"  # a whole loss, whose weight the caller has given
_ASK_FOR_WEIGHT = "call model.backward(loss, weight=...) with the number of items that the loss is a mean of"
_is_close = partial(math.isclose, rel_tol=1e-4)

Slope = tuple[float, float]  # a mean's or a sum's value, or NaN if that is not known, and a term's derivative by it
Key = tuple[str, int]  # names one mean on all ranks: its kind, and its place among those of that kind
Weights = list[list[tuple[Key, float]]]  # for each term of each rank, its mean and its weight in that


class Term(NamedTuple):
    kind: str  # one of the above, or else the op that took the mean
    count: float = 0.0  # type: ignore[assignment]
    factor: float = 1.0  # with which it enters the loss
    value: float | None = None  # times that factor, if it is known
    row: str | None = None  # set if it is a mean within one row of the batch
    other_counts: Sequence[float] = ()  # of further means in it, which cannot have weights of their own
    slopes: Sequence[Slope] = ()  # if it is a function of means or sums


class RankLoss(NamedTuple):
    """One rank's loss in one backward pass."""

    terms: Sequence[Term] = ()
    value: float = 0.0
    rows: float = 0.0  # NaN if it is not known
    weight: float | None = None  # as the caller has given it

    @staticmethod
    def from_json(fields: Sequence[Any]) -> "RankLoss":
        return RankLoss([Term(*each) for each in fields[0]], *fields[1:])


@dataclass
class Totals:
    """The counts and values of a loss's means, over all ranks and over one or more micro-batches."""

    counts: dict[Key, float] = field(default_factory=lambda: defaultdict(float))
    weighted_values: dict[Key, float] = field(default_factory=lambda: defaultdict(float))
    rows: float = 0.0
    factors: dict[str, list[float]] = field(default_factory=dict)  # of each kind's means, in order
    proportions: dict[Key, list[float]] = field(default_factory=dict)  # of the counts within one term
    slopes: dict[Key, Sequence[Slope]] = field(default_factory=dict)

    def divisor(self, key: Key) -> float:
        return 1.0 if key[0] == SUM else self.counts.get(key) or 1.0

    def loss(self) -> float:
        return sum(value / self.divisor(key) for key, value in self.weighted_values.items())

    def is_to_be_merged(self, losses: Sequence[RankLoss]) -> bool:
        """Whether a given weight now meets means that were counted. Those then count as one, by their rows."""
        return any(loss.weight for loss in losses) and not {kind for kind, _ in self.counts} <= {_GIVEN, SUM}

    def merge(self) -> Key:
        key = _GIVEN, 0
        self.weighted_values = defaultdict(float, {key: self.loss() * self.rows})
        self.counts = defaultdict(float, {key: self.rows})
        return key

    def add(self, losses: Sequence[RankLoss], averages: bool) -> Weights:
        """Adds a micro-batch. Returns its weights among all so far."""
        if any(loss.weight is not None and not 0 <= loss.weight < math.inf for loss in losses):
            raise ValueError(f"on some rank the weight is negative or not finite: {_ASK_FOR_WEIGHT}")
        counted = self._count(losses, averages)
        for loss, of_terms in zip(losses, counted):
            for key, count in dict(sorted(of_terms)).items():  # terms that share a key count once
                self.counts[key] += count
            for (key, count), value in zip(of_terms, _values_of(loss)):
                self.weighted_values[key] += count * value if count else 0.0  # a mean of nothing is NaN
            self.rows += loss.rows if loss.terms and loss.weight != 0 else 0.0
        if any(map(math.isnan, [*self.counts.values(), *(count for each in counted for _, count in each)])):
            raise ValueError(
                f"on some rank the rows behind the loss cannot be told from the model's inputs: {_ASK_FOR_WEIGHT}"
            )
        return [[(key, count / self.divisor(key)) for key, count in of_terms] for of_terms in counted]

    def _count(self, losses: Sequence[RankLoss], averages: bool) -> list[list[tuple[Key, float]]]:
        """For each term of each rank, its mean, and the rank's count in that mean."""
        if not averages:
            return [[((SUM, 0), float(loss.weight != 0))] * len(loss.terms) for loss in losses]
        if (_GIVEN, 0) in self.counts or any(loss.weight for loss in losses):
            weights = [loss.rows if loss.weight is None else loss.weight for loss in losses]
            return [[((_GIVEN, 0), weight)] * len(loss.terms) for loss, weight in zip(losses, weights)]

        counted = [[((ROWS, 0), 0.0)] * len(loss.terms) for loss in losses]
        places: dict[str, dict[int, list[int]]] = defaultdict(lambda: defaultdict(list))  # by kind and rank
        for rank, loss in enumerate(losses):
            for index, term in enumerate(loss.terms if loss.weight is None else ()):
                places[term.kind][rank].append(index)
        for kind, by_rank in sorted(places.items(), key=lambda item: item[0] == SHARED):
            terms = {rank: [losses[rank].terms[index] for index in indices] for rank, indices in by_rank.items()}
            if kind == SHARED:
                found = self._count_shared(losses, counted, list(by_rank))
            elif kind in (ROWS, SUM):
                found = {rank: [((kind, 0), losses[rank].rows if kind == ROWS else 1.0)] for rank in by_rank}
                functions = [[term for term in own if term.slopes] for rank, own in terms.items() if losses[rank].rows]
                if all(len(own) == 1 for own in functions):  # several may be those of a loop over samples
                    for (term,) in functions:
                        self._check_linearity((kind, 0), term)
            elif _is_loop_over_rows(list(terms.values())):
                found = {rank: [((kind, 0), len(own))] for rank, own in terms.items()}
            else:
                found = self._match(kind, {rank: own for rank, own in terms.items() if any(each.count for each in own)})
            for rank, own in found.items():
                for index, pair in zip(by_rank[rank], itertools.cycle(own)):  # one pair may stand for all
                    counted[rank][index] = pair
        return counted

    def _match(self, kind: str, terms: dict[int, list[Term]]) -> dict[int, list[tuple[Key, float]]]:
        """Pairs the ranks' means of one kind by their factors, or where those do not tell, by their order."""
        longest = [term.factor for term in max(terms.values(), key=len, default=())]
        factors = self.factors[kind] = self.factors.get(kind) or longest
        if len(longest) > len(factors):  # earlier micro-batches lacked some
            factors += [each for each in longest if each not in factors]
        found = {}
        for rank, own in terms.items():
            given = [term.factor for term in own]
            if all(given.count(each) == factors.count(each) == 1 for each in given) and kind != DIVIDED_SUM:
                positions = [factors.index(each) for each in given]
            elif len(given) == len(factors):
                positions = list(range(len(given)))
            else:
                raise ValueError(
                    f"the ranks' losses add up different numbers of means ({kind}), so it is not clear which belong "
                    f"together. Compute the same terms on all ranks, even of no rows, or {_ASK_FOR_WEIGHT}"
                )
            found[rank] = [((kind, position), term.count) for position, term in zip(positions, own)]
            for (key, _), term in zip(found[rank], own):
                self._check_proportions(key, term)
                if term.count:
                    self._check_linearity(key, term)
        return found

    def _check_proportions(self, key: Key, term: Term) -> None:
        if not term.count and not any(term.other_counts):
            return
        own = [count / (term.count + sum(term.other_counts)) for count in term.other_counts]
        if not all(map(_is_close, own, self.proportions.setdefault(key, own))):
            raise ValueError(
                "the loss is not a sum of its means, whose counts differ between the ranks. Give each mean a term of "
                f"its own, as in w[0] * a + w[1] * b, or gather the rows with all_gather, or {_ASK_FOR_WEIGHT}"
            )

    def _check_linearity(self, key: Key, term: Term) -> None:
        """A term is linear in a mean if its slope stays the same where the mean differs."""
        # A function of one row may be a sample's loss, and a slope that is not finite is for a GradScaler to find.
        if term.row or not all(math.isfinite(slope) for _, slope in term.slopes):
            return
        pairs = zip(term.slopes, self.slopes.setdefault(key, term.slopes))
        if any(own[0] != other[0] and not _is_close(own[1], other[1]) for own, other in pairs):
            raise ValueError(
                "the loss is not linear in its means or sums, as with their root or ratio. Compute it from all ranks' "
                f"rows, with all_gather. To average the ranks' own losses instead, {_ASK_FOR_WEIGHT}"
            )

    def _count_shared(
        self, losses: Sequence[RankLoss], counted: list[list[tuple[Key, float]]], ranks: list[int]
    ) -> dict[int, list[tuple[Key, float]]]:
        """A shared term takes the weights of the first mean, so that it needs no gradient buffer of its own."""
        keys = (key for of_terms in counted for key, count in of_terms if count and key[0] != SUM)
        if (key := next(keys, None)) is None:
            return {rank: [((ROWS, 0), losses[rank].rows)] for rank in ranks}
        return {rank: [(key, max((n for each, n in counted[rank] if each == key), default=0.0))] for rank in ranks}


def _is_loop_over_rows(by_rank: list[list[Term]]) -> bool:
    """Whether each of these means is one sample's loss, and not a part of a mean over the batch."""
    each_has_a_row = all(len({term.row for term in terms} - {None}) == len(terms) for terms in by_rank)
    return each_has_a_row and any(len(terms) > 1 for terms in by_rank)


def _values_of(loss: RankLoss) -> list[float]:
    """The terms' values. What they leave of the loss goes to the first whose value is unknown, or to the first."""
    values = [term.value or 0.0 for term in loss.terms]
    unknown = [index for index, term in enumerate(loss.terms) if term.value is None]
    rest = loss.value - sum(values)
    if values and (unknown or math.isfinite(rest)):
        values[unknown[0] if unknown else 0] += rest
    return values
