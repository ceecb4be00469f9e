"""The owners of one dim's indices along one mesh axis, and lists of index ranges."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

Run = tuple[int, int]  # rank, length
Ranges = list[tuple[int, int]]  # ascending, disjoint and non-empty [start, stop)
Box = Sequence[Ranges]  # some indices along each dim


class Runs(NamedTuple):
    """A period of (rank, length) runs, repeated.

    Build one with `of`. Its form is canonical, so equal owners give equal, and equally hashed, values.
    """

    period: tuple[Run, ...]
    repeat: int

    @staticmethod
    def of(runs: Iterable[Run], repeat: int = 1) -> "Runs":
        merged = _merge(runs) if repeat else []
        if len(merged) <= 1:
            return Runs(tuple((rank, length * repeat) for rank, length in merged), 1)
        # A period that ends with the rank it starts with joins its next copy, so compare it as a ring.
        wraps = merged[0][0] == merged[-1][0]
        ring = [(merged[0][0], merged[0][1] + merged[-1][1]), *merged[1:-1]] if wraps else merged
        for step in range(2, len(ring) // 2 + 1):
            if len(ring) % step == 0 and ring[step:] == ring[:-step]:
                return Runs((*merged[:step], *merged[-1:] * wraps), repeat * len(ring) // step)
        return Runs(tuple(merged), repeat)

    @staticmethod
    def from_sizes(sizes: Iterable[int]) -> "Runs":
        return Runs.of(enumerate(sizes))

    @staticmethod
    def balanced(size: int, ranks: int) -> "Runs":
        each, spare = divmod(size, ranks)
        return Runs.from_sizes(each + (rank < spare) for rank in range(ranks))

    @staticmethod
    def concat(parts: Iterable["Runs"]) -> "Runs":
        return Runs.of(run for part in parts for run in part.expanded())

    @property
    def size(self) -> int:
        return sum([length for _, length in self.period]) * self.repeat

    def expanded(self) -> list[Run]:
        """Every run in order, with neighbours merged."""
        return _merge(self.period * self.repeat)

    def local_size(self, rank: int) -> int:
        return sum([length for owner, length in self.period if owner == rank]) * self.repeat

    def sizes(self, ranks: int) -> tuple[int, ...]:
        return tuple(self.local_size(rank) for rank in range(ranks))

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """The rank, start and stop of every run."""
        start = 0
        for rank, length in self.expanded():
            yield rank, start, (start := start + length)

    def ranges(self, rank: int) -> Ranges:
        return [(start, stop) for owner, start, stop in self.spans() if owner == rank]

    def slice(self, start: int, stop: int, step: int = 1) -> "Runs":
        """The owners of range(start, stop, step), which lies within the dim."""
        if start >= stop:
            return Runs.of([])
        width = self.size // self.repeat
        if stop - start > width and width % step == 0 and (stop - start) % width == 0:
            return self.slice(start, start + width, step).tile((stop - start) // width)
        first, last = start // width, -(-stop // width)
        at, taken, runs = first * width, 0, []
        for rank, length in self.period * (last - first):
            at += length
            before = len(range(start, min(at, stop), step))
            runs.append((rank, before - taken))
            taken = before
        return Runs.of(runs)

    def within(self, ranges: Ranges) -> "Runs":
        """The owners of just these indices."""
        return Runs.concat(self.slice(start, stop) for start, stop in ranges)

    def flip(self) -> "Runs":
        return Runs(self.period[::-1], self.repeat)

    def scale(self, inner: int) -> "Runs":
        """The owners after each index becomes `inner` neighbours."""
        return self if inner == 1 else Runs.of([(rank, n * inner) for rank, n in self.period], self.repeat)

    def tile(self, outer: int) -> "Runs":
        """The owners of `outer` copies of the dim, end to end."""
        return self if outer == 1 else Runs.of(self.period, self.repeat * outer)

    def factor(self, outer: int, size: int, inner: int) -> "Runs | None":
        """The owners of the middle dim when this one is seen as (outer, size, inner), if it alone decides."""
        if outer == inner == 1:
            return self
        if len(self.period) <= 1:
            return Runs.of((rank, size) for rank, _ in self.period) if self.period or not size else None
        if self.repeat % outer or any(length % inner for _, length in self.period):
            return None
        return Runs(tuple((rank, length // inner) for rank, length in self.period), self.repeat // outer)


def _merge(runs: Iterable[Run]) -> list[Run]:
    merged: list[Run] = []
    for rank, length in runs:
        if merged and merged[-1][0] == rank:
            merged[-1] = (rank, merged[-1][1] + length)
        elif length:
            merged.append((rank, length))
    return merged


def pieces(cuts: Iterable[Runs], size: int) -> Ranges:
    """The longest stretches of a dim within which none of the cuts changes owner."""
    edges = sorted({0, size, *(stop for runs in cuts for _, _, stop in runs.spans())})
    return list(pairwise(edges))


def whole(shape: Sequence[int]) -> list[Ranges]:
    """All the indices along each dim."""
    return [[(0, size)] if size else [] for size in shape]


def total(ranges: Ranges) -> int:
    return sum([stop - start for start, stop in ranges])


def intersect(a: Ranges, b: Ranges) -> Ranges:
    common, i, j = [], 0, 0
    while i < len(a) and j < len(b):
        start, stop = max(a[i][0], b[j][0]), min(a[i][1], b[j][1])
        if start < stop:
            common.append((start, stop))
        i, j = i + (a[i][1] == stop), j + (b[j][1] == stop)
    return common


def local_positions(part: Ranges, whole: Ranges) -> Ranges:
    """Where `part` lies in a buffer that stores the indices of `whole` end to end."""
    starts = [start for start, _ in whole]
    offsets = [0, *accumulate(stop - start for start, stop in whole)]
    found: Ranges = []
    for start, stop in part:
        home = bisect_right(starts, start) - 1
        at = offsets[home] + start - starts[home]
        first = found.pop()[0] if found and found[-1][1] == at else at
        found.append((first, at + stop - start))
    return found
