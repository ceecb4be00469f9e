"""Which features of one layer each rank works on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise

from anyshard.layout import REPLICATE, Ranges, ResolvedPlacement, ResolvedShard, Runs, total


@dataclass(frozen=True)
class Split:
    """Ranks may share features, as they do a KV head. Around the layer a rank may also see blank ones."""

    size: int
    used: Sequence[Ranges]
    # For each rank: how many features the code around the layer sees, and where among them the used ones lie.
    seen: Sequence[tuple[int, Ranges]]

    @staticmethod
    def of_sizes(sizes: Sequence[int]) -> "Split":
        used = [_span(*edges) for edges in pairwise([0, *accumulate(sizes)])]
        return Split(sum(sizes), used, [(size, _span(0, size)) for size in sizes])

    @staticmethod
    def of_units(count: int, width: int, used: Sequence[range], seen: Sequence[tuple[int, int]]) -> "Split":
        """In units of `width` features. `seen` is each rank's number of units, and the first used one's place."""
        return Split(
            count * width,
            [_span(units.start * width, units.stop * width) for units in used],
            [(n * width, _span(at * width, (at + len(units)) * width)) for units, (n, at) in zip(used, seen)],
        )

    def __add__(self, other: "Split") -> "Split":
        """The split of two layers fused into one."""
        return Split(
            self.size + other.size,
            [a + _shifted(b, self.size) for a, b in zip(self.used, other.used)],
            [(n + m, a + _shifted(b, n)) for (n, a), (m, b) in zip(self.seen, other.seen)],
        )

    @cached_property
    def runs(self) -> Runs | None:
        """Each feature's owner, or None if ranks share some."""
        if sum(map(total, self.used)) != self.size:
            return None
        spans = sorted((start, rank, stop - start) for rank, own in enumerate(self.used) for start, stop in own)
        return Runs.of((rank, length) for _, rank, length in spans)

    def axis(self, dim: int) -> ResolvedPlacement:
        """How a float parameter is laid out. If ranks share features, all hold the whole of it."""
        return REPLICATE if self.runs is None else ResolvedShard(dim, self.runs)


def _span(start: int, stop: int) -> Ranges:
    return [(start, stop)] if start < stop else []


def _shifted(ranges: Ranges, by: int) -> Ranges:
    return [(start + by, stop + by) for start, stop in ranges]
