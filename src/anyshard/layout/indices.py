"""Sets of indices that may repeat with a period, and then take no more room than one period."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from math import lcm
from typing import NamedTuple

from anyshard.layout.ranges import Ranges, intersect, total


class Stripes(NamedTuple):
    """Some ranges, `repeat` times over. Each copy lies `step` after the last, and ends before the next begins."""

    ranges: tuple[tuple[int, int], ...]
    step: int = 0
    repeat: int = 1

    @property
    def start(self) -> int:
        return self.ranges[0][0]

    @property
    def stop(self) -> int:
        return self.ranges[-1][1] + (self.repeat - 1) * self.step

    @property
    def total(self) -> int:
        return total(self.ranges) * self.repeat

    def count_below(self, index: int) -> int:
        if index >= self.stop:
            return self.total
        copies = max(index - self.start, 0) // self.step if self.repeat > 1 else 0
        index -= copies * self.step
        return copies * total(self.ranges) + sum(
            min(stop, index) - start for start, stop in self.ranges if start < index
        )

    def between(self, low: int, high: int) -> Ranges:
        """Lists the ranges from `low` to `high`, cut at those two."""
        copies = range(1)
        if self.repeat > 1:
            first_copy = max(low - self.start, 0) // self.step
            copies = range(first_copy, min((high - self.start) // self.step + 1, self.repeat))
        found = []
        for copy in copies:
            shift = copy * self.step
            for start, stop in self.ranges:
                start, stop = max(start + shift, low), min(stop + shift, high)
                if start < stop:
                    found.append((start, stop))
        return found


@dataclass(frozen=True, eq=False)
class Indices:
    """Some indices of one dim, in ascending order. The same ones can be written as several series of stripes."""

    stripes: tuple[Stripes, ...]

    @staticmethod
    def of(ranges: Iterable[tuple[int, int]]) -> "Indices":
        listed = tuple((start, stop) for start, stop in ranges if start < stop)
        return Indices((Stripes(listed),) if listed else ())

    @staticmethod
    def of_slice(start: int, stop: int, step: int = 1) -> "Indices":
        count = len(range(start, stop, step))
        if step == 1 or count <= 1:
            return Indices.of([(start, start + count)])
        return Indices((Stripes(((start, start + 1),), step, count),))

    @property
    def total(self) -> int:
        return sum([each.total for each in self.stripes])

    @property
    def span(self) -> range:
        """From the first index to the last."""
        return range(self.stripes[0].start, self.stripes[-1].stop) if self.stripes else range(0)

    @property
    def is_one_range(self) -> bool:
        return self.total == len(self.span)

    @property
    def is_periodic(self) -> bool:
        return any(each.repeat > 1 for each in self.stripes)

    def count_below(self, index: int) -> int:
        return sum([each.count_below(index) for each in self.stripes])

    def ranges(self) -> Ranges:
        """Lists every range, which takes time for each period."""
        merged: Ranges = []
        for each in self.stripes:
            for start, stop in each.between(each.start, each.stop):
                if merged and merged[-1][1] == start:
                    start, _ = merged.pop()
                merged.append((start, stop))
        return merged

    def __and__(self, other: "Indices") -> "Indices":
        ours, theirs = self._simple_stripes(), other._simple_stripes()
        common: list[Stripes] = []
        i = j = 0
        while i < len(ours) and j < len(theirs):
            common += _common(ours[i], theirs[j])
            if ours[i].stop <= theirs[j].stop:
                i += 1
            else:
                j += 1
        return Indices(tuple(common))

    def _simple_stripes(self) -> list[Stripes]:
        """Stripes that each repeat, or are one range."""
        simple = []
        for each in self.stripes:
            simple += [each] if each.repeat > 1 else [Stripes((one,)) for one in each.ranges]
        return simple


def _common(a: Stripes, b: Stripes) -> list[Stripes]:
    def listed(low: int, high: int) -> tuple[tuple[int, int], ...]:
        return tuple(intersect(a.between(low, high), b.between(low, high)))

    start, stop = max(a.start, b.start), min(a.stop, b.stop)
    step = lcm(*(each.step for each in (a, b) if each.repeat > 1))
    cycles = (stop - start) // step if a.repeat > 1 or b.repeat > 1 else 0
    if cycles < 2:
        found = [Stripes(listed(start, stop))]
    else:
        found = [Stripes(listed(start, start + step), step, cycles), Stripes(listed(start + cycles * step, stop))]
    return [each for each in found if each.ranges]


Selection = Sequence[Indices]  # some indices along each dim


def everything(shape: Sequence[int]) -> Selection:
    return [Indices.of_slice(0, size) for size in shape]


def shape_of(selection: Selection) -> tuple[int, ...]:
    return tuple(indices.total for indices in selection)
