"""The indices of a stored piece: their form in a manifest, and the check that pieces cover a tensor exactly once.

Give each element the term `x ** i * y ** j * ...` of its indices. Pieces cover a tensor once just if their terms add
up to the tensor's polynomial. Each sum is a product of geometric series, so comparing the two at one random point takes
linear time, whatever the pieces' shapes. It errs with a chance below 2 ** -60.
"""

import functools
import secrets
from collections.abc import Iterable
from itertools import chain
from typing import Any

from anyshard.layout import Indices, Selection, Shape, Stripes, everything

_PRIME = 2**127 - 1


def to_json(selection: Selection) -> list[list[Any]]:
    listed: list[list[Any]] = []
    for indices in selection:
        listed.append([])
        for each in indices.stripes:
            listed[-1] += [[each.ranges, each.step, each.repeat]] if each.repeat > 1 else each.ranges
    return listed


def from_json(listed: list[list[Any]]) -> Selection:
    return [Indices(tuple(map(_stripes_from_json, entries))) for entries in listed]


def _stripes_from_json(entry: list[Any]) -> Stripes:
    ranges, step, repeat = entry if len(entry) == 3 else ([entry], 0, 1)
    return Stripes(tuple((start, stop) for start, stop in ranges), step, repeat)


def is_valid(indices: Indices, size: int) -> bool:
    """Whether indices from a file are integers in ascending order, within a dim of `size`."""
    done = 0
    for each in indices.stripes:
        edges = list(chain.from_iterable(each.ranges))
        if not edges or any(type(number) is not int for number in (*edges, each.step, each.repeat)):
            return False
        is_ascending = [done, *edges] == sorted([done, *edges]) and all(start < stop for start, stop in each.ranges)
        copies_are_apart = each.repeat == 1 or (each.repeat > 1 and each.step >= edges[-1] - edges[0])
        if not (is_ascending and copies_are_apart):
            return False
        done = each.stop
    return done <= size


def cover_once(pieces: Iterable[Selection], shape: Shape) -> bool:
    return sum(map(checksum, pieces)) % _PRIME == checksum(everything(shape))


def checksum(selection: Selection) -> int:
    """A number that stands for the selected elements, however they are written. It differs between processes."""
    product = 1
    for dim, indices in enumerate(selection):
        product = product * sum(_series(each, _point(dim)) for each in indices.stripes) % _PRIME
    return product


@functools.cache
def _point(dim: int) -> int:
    return 2 + secrets.randbelow(_PRIME - 2)


def _series(stripes: Stripes, x: int) -> int:
    """The sum of `x ** index`, times the `x - 1` that all such sums have in common."""
    one_copy = sum(_power(x, stop) - _power(x, start) for start, stop in stripes.ranges)
    return one_copy * _copies(stripes.step, stripes.repeat, x) % _PRIME


@functools.lru_cache(maxsize=4096)
def _power(x: int, exponent: int) -> int:
    """Large exponents are split in two, so that nearby ones share most of the work."""
    low = exponent % 1024
    if low in (0, exponent):
        return pow(x, exponent, _PRIME)
    return _power(x, exponent - low) * _power(x, low) % _PRIME


@functools.lru_cache(maxsize=256)
def _copies(step: int, repeat: int, x: int) -> int:
    if repeat == 1:
        return 1
    return (pow(x, step * repeat, _PRIME) - 1) * pow(pow(x, step, _PRIME) - 1, -1, _PRIME) % _PRIME
