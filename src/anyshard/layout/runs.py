"""The owners of one dim's indices along one mesh axis, and lists of index ranges."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

Run = tuple[int, int]  # rank, length
Ranges = list[tuple[int, int]]  # ascending, disjoint and non-empty [start, stop)
Box = Sequence[Ranges]  # some indices along each dim


class Runs(NamedTuple):
    """Says which rank owns each index of a dim, as a period of (rank, length) runs that is repeated.

    Build one with `of`. Its form is canonical, so equal owners give equal, and equally hashed, values.
    """

    period: tuple[Run, ...]
    repeat: int

    @staticmethod
    def of(runs: Iterable[Run], repeat: int = 1) -> "Runs":
        """The canonical form of `repeat` copies of these runs: neighbours merged, and the shortest period."""
        merged = _merge(runs) if repeat else []
        if len(merged) <= 1:
            return Runs(tuple((rank, length * repeat) for rank, length in merged), 1)
        # A period that ends with the rank it starts with joins its next copy, so compare it as a ring.
        first_rank, first_length = merged[0]
        last_rank, last_length = merged[-1]
        wraps = first_rank == last_rank
        ring = [(first_rank, first_length + last_length), *merged[1:-1]] if wraps else merged
        for step in range(2, len(ring) // 2 + 1):
            if len(ring) % step == 0 and ring[step:] == ring[:-step]:
                period = merged[:step]
                if wraps:
                    period.append(merged[-1])
                return Runs(tuple(period), repeat * len(ring) // step)
        return Runs(tuple(merged), repeat)

    @staticmethod
    def from_sizes(sizes: Iterable[int]) -> "Runs":
        """One run for each rank, in rank order."""
        return Runs.of(enumerate(sizes))

    @staticmethod
    def balanced(size: int, ranks: int) -> "Runs":
        """Runs that are as equal as can be, with the longer ones first."""
        each, spare = divmod(size, ranks)
        return Runs.from_sizes(each + 1 if rank < spare else each for rank in range(ranks))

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
            stop = start + length
            yield rank, start, stop
            start = stop

    def ranges(self, rank: int) -> Ranges:
        """The indices that `rank` owns."""
        return [(start, stop) for owner, start, stop in self.spans() if owner == rank]

    def slice(self, start: int, stop: int, step: int = 1) -> "Runs":
        """The owners of range(start, stop, step), which lies within the dim."""
        if start >= stop:
            return Runs.of([])
        width = self.size // self.repeat  # of one period
        if stop - start > width and width % step == 0 and (stop - start) % width == 0:
            return self.slice(start, start + width, step).tile((stop - start) // width)
        first_period = start // width
        stop_period = (stop + width - 1) // width
        run_stop = first_period * width
        taken = 0
        runs = []
        for rank, length in self.period * (stop_period - first_period):
            run_stop += length
            taken_with_run = len(range(start, min(run_stop, stop), step))
            runs.append((rank, taken_with_run - taken))
            taken = taken_with_run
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
        """The owners of the middle dim when this dim is reshaped to (outer, size, inner).

        Returns None if an element's owner would depend on more than its index in the middle dim.
        """
        if outer == inner == 1:
            return self
        if not self.period and size:
            return None
        if len(self.period) <= 1:
            return Runs.of((rank, size) for rank, _ in self.period)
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


def pieces(all_runs: Iterable[Runs], size: int) -> Ranges:
    """The longest stretches of a dim within which the owner changes in none of `all_runs`."""
    edges = {0, size}
    for runs in all_runs:
        for _, _, stop in runs.spans():
            edges.add(stop)
    return list(pairwise(sorted(edges)))


def whole(shape: Sequence[int]) -> list[Ranges]:
    """All the indices along each dim."""
    return [[(0, size)] if size else [] for size in shape]


def total(ranges: Ranges) -> int:
    """The number of indices in the ranges."""
    return sum([stop - start for start, stop in ranges])


def intersect(a: Ranges, b: Ranges) -> Ranges:
    """The indices that are in both `a` and `b`."""
    common = []
    i = j = 0
    while i < len(a) and j < len(b):
        start = max(a[i][0], b[j][0])
        stop = min(a[i][1], b[j][1])
        if start < stop:
            common.append((start, stop))
        if a[i][1] == stop:
            i += 1
        if b[j][1] == stop:
            j += 1
    return common


def local_positions(part: Ranges, whole: Ranges) -> Ranges:
    """Where `part` lies in a buffer that stores the indices of `whole` end to end."""
    starts = [start for start, _ in whole]
    offsets = [0, *accumulate(stop - start for start, stop in whole)]
    found: Ranges = []
    for start, stop in part:
        containing = bisect_right(starts, start) - 1
        local_start = offsets[containing] + start - starts[containing]
        local_stop = local_start + stop - start
        if found and found[-1][1] == local_start:
            found[-1] = (found[-1][0], local_stop)
        else:
            found.append((local_start, local_stop))
    return found
