"""The owners of one dim's indices along one mesh axis."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from math import lcm, prod

from anyshard.layout.indices import Indices, Selection, Stripes
from anyshard.layout.ranges import Ranges

Run = tuple[int, int]  # rank, length


class Stretch:
    """A period of runs, `repeat` times over."""

    __slots__ = ("edges", "period", "repeat", "size", "width")

    def __init__(self, period: Iterable[Run], repeat: int = 1) -> None:
        merged = _merge(period) if repeat else []
        if len(merged) <= 1:
            merged, repeat = [(rank, length * repeat) for rank, length in merged], 1
        self.period, self.repeat = tuple(merged), repeat
        self.edges = [0, *accumulate([length for _, length in merged])]  # of the runs of one period
        self.width = self.edges[-1]
        self.size = self.width * repeat

    def between(self, start: int, stop: int) -> list["Stretch"]:
        """The part from `start` to `stop`: the end of one period, whole ones, and the start of another."""
        if start == 0 and stop == self.size:
            return [self]
        first, head = divmod(start, self.width)
        last, tail = divmod(stop, self.width)
        if first == last:
            return [self._of_one_period(head, tail)]
        middle = Stretch(self.period, last - first - 1)
        return [self._of_one_period(head, self.width), middle, self._of_one_period(0, tail)]

    def _of_one_period(self, start: int, stop: int) -> "Stretch":
        edges = self.edges
        touched = range(bisect_right(edges, start) - 1, bisect_left(edges, stop))
        return Stretch([(self.period[i][0], min(edges[i + 1], stop) - max(edges[i], start)) for i in touched])


class Runs:
    """Says which rank owns each index of a dim, as a series of stretches. No method's cost grows with their repeats.

    The same owners can be cut into stretches in several ways, and ranks may hold different ones. Those compare
    equal, so nothing that ranks must agree on may depend on the stretches.
    """

    __slots__ = ("_edges", "_hash", "local_sizes", "size", "stretches")

    def __init__(self, stretches: Iterable[Stretch]) -> None:
        self.stretches = _join(stretches)
        self._edges = [0, *accumulate([each.size for each in self.stretches])]
        self.size = self._edges[-1]
        self.local_sizes: dict[int, int] = {}  # of the ranks that own any index
        for each in self.stretches:
            for rank, length in each.period:
                self.local_sizes[rank] = self.local_sizes.get(rank, 0) + length * each.repeat
        self._hash = hash(tuple(self.local_sizes.items()))

    @staticmethod
    def of(runs: Iterable[Run], repeat: int = 1) -> "Runs":
        return Runs([Stretch(runs, repeat)])

    @staticmethod
    def from_sizes(sizes: Iterable[int]) -> "Runs":
        """One run for each rank, in rank order."""
        return Runs.of(enumerate(sizes))

    @staticmethod
    def balanced(size: int, ranks: int) -> "Runs":
        """Runs that are as equal as can be, with the longer ones first."""
        each, spare = divmod(size, ranks)
        return Runs.from_sizes([each + 1] * spare + [each] * (ranks - spare))

    @staticmethod
    def concat(parts: Iterable["Runs"]) -> "Runs":
        return Runs(stretch for part in parts for stretch in part.stretches)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Runs) or self._hash != other._hash or self.local_sizes != other.local_sizes:
            return False
        if self is other or self._parts() == other._parts():
            return True
        return all(other.within(own).local_sizes.keys() == {rank} for rank, own in self.by_rank().items())

    def __repr__(self) -> str:
        return f"Runs({self._parts()})"

    def _parts(self) -> list[tuple[tuple[Run, ...], int]]:
        return [(each.period, each.repeat) for each in self.stretches]

    @property
    def has_one_run_each(self) -> bool:
        is_periodic = any(each.repeat > 1 for each in self.stretches)
        return not is_periodic and sum(len(each.period) for each in self.stretches) == len(self.local_sizes)

    def expanded(self) -> list[Run]:
        """Every run in order, with neighbours merged. Unlike the other methods, this takes time for each."""
        return _merge(run for each in self.stretches for run in each.period * each.repeat)

    def spans(self) -> Iterator[tuple[int, int, int]]:
        """The rank, start and stop of each of the expanded runs."""
        start = 0
        for rank, length in self.expanded():
            yield rank, start, start + length
            start += length

    def owner_of(self, index: int) -> int:
        return self._between(index, index + 1)[0].period[0][0]

    def local_size(self, rank: int) -> int:
        return self.local_sizes.get(rank, 0)

    def sizes(self, ranks: int) -> tuple[int, ...]:
        return tuple(map(self.local_size, range(ranks)))

    def indices(self, rank: int) -> Indices:
        """The indices that `rank` owns."""
        stripes = []
        for start, each in zip(self._edges, self.stretches):
            spans = zip(each.period, each.edges)
            ranges = [(start + edge, start + edge + length) for (owner, length), edge in spans if owner == rank]
            if ranges:
                stripes.append(Stripes(tuple(ranges), each.width, each.repeat))
        return Indices(tuple(stripes))

    def by_rank(self) -> dict[int, Indices]:
        """The indices of every rank, found in one pass. Any other rank may be looked up too, and has none."""
        stripes: dict[int, list[Stripes]] = defaultdict(list)
        for start, each in zip(self._edges, self.stretches):
            ranges: dict[int, Ranges] = defaultdict(list)
            for (rank, length), edge in zip(each.period, each.edges):
                ranges[rank].append((start + edge, start + edge + length))
            for rank, own in ranges.items():
                stripes[rank].append(Stripes(tuple(own), each.width, each.repeat))
        return defaultdict(lambda: Indices(()), {rank: Indices(tuple(own)) for rank, own in stripes.items()})

    def slice(self, start: int, stop: int, step: int = 1) -> "Runs":
        """The owners of range(start, stop, step), which lies within the dim."""
        return self.within(Indices.of_slice(start, stop, step))

    def within(self, indices: Indices) -> "Runs":
        """The owners of just these indices."""
        found: list[Stretch] = []
        for stripes in indices.stripes:
            if stripes.repeat == 1:
                found += self._within_ranges(stripes.ranges)
                continue
            start = stripes.start
            for stretch in self._between(stripes.start, stripes.stop):
                found += self._within_stripes(stripes, stretch, start)
                start += stretch.size
        return Runs(found)

    def _between(self, start: int, stop: int) -> list[Stretch]:
        edges, found = self._edges, []
        for i in range(bisect_right(edges, start) - 1, bisect_left(edges, stop)):
            found += self.stretches[i].between(max(start - edges[i], 0), min(stop, edges[i + 1]) - edges[i])
        return [each for each in found if each.size]

    def _within_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[Stretch]:
        return [stretch for start, stop in ranges for stretch in self._between(start, stop)]

    def _within_stripes(self, stripes: Stripes, stretch: Stretch, start: int) -> list[Stretch]:
        """The owners of the stripes' indices in a stretch of this dim that lies within their span, from `start`."""

        def listed(low: int, high: int) -> list[Stretch]:
            """Walks whichever of the two patterns is the coarser."""
            if stripes.step > stretch.width and stretch.repeat > 1:
                return self._within_ranges(stripes.between(low, high))
            spans = Runs(self._between(low, high)).spans()
            return [
                Stretch((rank, stripes.count_below(low + b) - stripes.count_below(low + a)) for rank, a, b in spans)
            ]

        common_period = lcm(stretch.width, stripes.step)
        cycles = stretch.size // common_period
        if cycles < 2:
            return listed(start, start + stretch.size)
        cycled = Runs(listed(start, start + common_period)).tile(cycles)
        return [*cycled.stretches, *listed(start + cycles * common_period, start + stretch.size)]

    def flip(self) -> "Runs":
        return Runs(Stretch(each.period[::-1], each.repeat) for each in reversed(self.stretches))

    def scale(self, inner: int) -> "Runs":
        """The owners after each index becomes `inner` neighbours."""
        if inner == 1:
            return self
        return Runs(Stretch([(rank, n * inner) for rank, n in each.period], each.repeat) for each in self.stretches)

    def tile(self, outer: int) -> "Runs":
        """The owners of `outer` copies of the dim, end to end."""
        if outer == 1:
            return self
        if len(self.stretches) == 1:
            return Runs.of(self.stretches[0].period, self.stretches[0].repeat * outer)
        # Periods do not nest, so either the copies or the repeats within one are written out.
        if outer < max((each.repeat for each in self.stretches), default=0):
            return Runs(self.stretches * outer)
        return Runs.of(self.expanded(), outer)

    def factor(self, outer: int, size: int, inner: int) -> "Runs | None":
        """The owners of the middle dim when this dim is reshaped to (outer, size, inner).

        Returns None if an element's owner would depend on more than its index in the middle dim.
        """
        if outer == inner == 1:
            return self
        if not self.size and size:
            return None
        if len(self.local_sizes) <= 1:
            return Runs.of((rank, size) for rank in self.local_sizes)
        if any(count % (outer * inner) for count in self.local_sizes.values()):
            return None
        middle = self.slice(0, size * inner, inner)
        return middle if middle.scale(inner).tile(outer) == self else None


def _merge(runs: Iterable[Run]) -> list[Run]:
    merged: list[Run] = []
    for rank, length in runs:
        if merged and merged[-1][0] == rank:
            merged[-1] = (rank, merged[-1][1] + length)
        elif length:
            merged.append((rank, length))
    return merged


def _join(stretches: Iterable[Stretch]) -> tuple[Stretch, ...]:
    """Makes one stretch of neighbours that have the same period, and then of neighbours that do not repeat."""
    repeated: list[Stretch] = []
    for each in stretches:
        if repeated and repeated[-1].period == each.period:
            repeated[-1] = Stretch(each.period, repeated[-1].repeat + each.repeat)
        elif each.size:
            repeated.append(each)
    if len(repeated) <= 1:
        return tuple(repeated)
    joined: list[Stretch] = []
    for is_periodic, neighbours in groupby(repeated, lambda each: each.repeat > 1):
        if is_periodic:
            joined += neighbours
        else:
            joined.append(Stretch(run for each in neighbours for run in each.period))
    return tuple(joined)


def positions_in(outer: Indices, wanted: Indices) -> Indices:
    """Where the `wanted` indices lie in a buffer that stores `outer` end to end. Those that it lacks are left out."""
    return _as_owners(wanted, outer.span.stop).within(outer).indices(1)


def flat_positions(selection: Selection, shape: Sequence[int]) -> Indices:
    """Where the selected elements lie in a flattened tensor of this shape."""
    positions = Indices.of_slice(0, prod(shape))
    for dim, indices in enumerate(selection):
        if indices.total != shape[dim]:
            positions &= (
                _as_owners(indices, shape[dim]).scale(prod(shape[dim + 1 :])).tile(prod(shape[:dim])).indices(1)
            )
    return positions


def _as_owners(indices: Indices, least_size: int) -> Runs:
    """Runs in which rank 1 owns these indices, and rank 0 all others."""
    stretches, done = [], 0
    for stripes in indices.stripes:
        edges = [edge for each in stripes.ranges for edge in each]
        copy = [(1 - nth % 2, stop - start) for nth, (start, stop) in enumerate(pairwise(edges))]
        stretches.append(Stretch([(0, stripes.start - done)]))
        if stripes.repeat > 1:
            stretches.append(Stretch([*copy, (0, edges[0] + stripes.step - edges[-1])], stripes.repeat - 1))
        stretches.append(Stretch(copy))
        done = stripes.stop
    return Runs([*stretches, Stretch([(0, max(least_size - done, 0))])])
