"""Which features of one layer each rank works on."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, chain, pairwise
from typing import NamedTuple

from anyshard.layout import REPLICATE, Ranges, ResolvedPlacement, ResolvedShard, Runs, total


class Padded(NamedTuple):
    """A rank's features as the code around the layer sees them: the real ones, among others that are zero."""

    size: int
    real: Ranges


@dataclass(frozen=True)
class Split:
    """For each rank, the features that it uses. Ranks may share some, as they do a KV head."""

    size: int
    used: Sequence[Ranges]
    padded: Sequence[Padded]
    runs: Runs | None = field(init=False, compare=False)  # each feature's owner, or None if ranks share some

    def __post_init__(self) -> None:
        object.__setattr__(self, "runs", self._find_runs())

    @staticmethod
    def of_sizes(sizes: Sequence[int]) -> "Split":
        """Gives each rank one stretch of features, with no padding."""
        used = [_ranges(start, stop) for start, stop in pairwise([0, *accumulate(sizes)])]
        return Split(sum(sizes), used, [Padded(size, _ranges(0, size)) for size in sizes])

    def scaled(self, factor: int) -> "Split":
        """The split after each feature becomes `factor` neighbours, as a head does."""
        return self._converted(lambda count: count * factor)

    def resized(self, size: int) -> "Split | None":
        """The split of another number of features in the same proportions, or None if that would cut a feature."""
        ranges = [each for own in self.used for each in own] + [each for own in self.padded for each in own.real]
        unit = math.gcd(self.size, *chain.from_iterable(ranges), *(each.size for each in self.padded))
        if size % (self.size // unit):
            return None
        return self._converted(lambda count: count * size // self.size)

    def _converted(self, convert: Callable[[int], int]) -> "Split":
        def converted(ranges: Ranges) -> Ranges:
            return [(convert(start), convert(stop)) for start, stop in ranges]

        padded = [Padded(convert(each.size), converted(each.real)) for each in self.padded]
        return Split(convert(self.size), [converted(used) for used in self.used], padded)

    def __add__(self, other: "Split") -> "Split":
        """The split of two layers fused into one."""
        return Split(
            self.size + other.size,
            [a + _shifted(b, self.size) for a, b in zip(self.used, other.used)],
            [Padded(a.size + b.size, a.real + _shifted(b.real, a.size)) for a, b in zip(self.padded, other.padded)],
        )

    def _find_runs(self) -> Runs | None:
        if sum(map(total, self.used)) != self.size:
            return None
        spans = sorted((start, rank, stop - start) for rank, own in enumerate(self.used) for start, stop in own)
        return Runs.of((rank, length) for _, rank, length in spans)

    def placement(self, dim: int) -> ResolvedPlacement:
        """The placement of a float parameter with the features along `dim`. If ranks share any, all hold it whole."""
        return REPLICATE if self.runs is None else ResolvedShard(dim, self.runs)


def _ranges(start: int, stop: int) -> Ranges:
    return [(start, stop)] if start < stop else []


def _shifted(ranges: Ranges, by: int) -> Ranges:
    return [(start + by, stop + by) for start, stop in ranges]
