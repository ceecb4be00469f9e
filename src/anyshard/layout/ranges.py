"""Lists of index ranges."""

from collections.abc import Sequence

Ranges = list[tuple[int, int]]  # ascending, disjoint and non-empty [start, stop)
Box = Sequence[Ranges]  # some indices along each dim


def whole(shape: Sequence[int]) -> list[Ranges]:
    """All the indices along each dim."""
    return [[(0, size)] if size else [] for size in shape]


def total(ranges: Sequence[tuple[int, int]]) -> int:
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
