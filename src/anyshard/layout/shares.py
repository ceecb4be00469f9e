"""Dividing work in given proportions."""

from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from math import lcm


def check_shares(shares: Sequence[float] | None, ranks: int) -> list[float]:
    """Returns one valid share for each rank, or raises. None means equal shares."""
    shares = [1.0] * ranks if shares is None else [float(share) for share in shares]
    if len(shares) != ranks:
        raise ValueError(f"shares needs one number for each of the {ranks} rank(s), not {shares}")
    _check_values(shares)
    return shares


def _check_values(shares: Sequence[float]) -> None:
    if not all(0 <= share < float("inf") for share in shares) or not any(shares):
        raise ValueError(f"shares must be finite and not negative, and one must be positive: got {shares}")


def apportion(count: int, shares: Sequence[float]) -> tuple[int, ...]:
    """Divides `count` into integers in proportion to `shares`. Leftovers go by largest remainder, then by rank."""
    _check_values(shares)
    # Over a common denominator the arithmetic is exact, and several times faster than with fractions.
    exact = [Fraction(share) for share in shares]
    denominator = lcm(*(share.denominator for share in exact))
    weights = [share.numerator * (denominator // share.denominator) for share in exact]
    total_weight = sum(weights)
    parts = [count * weight // total_weight for weight in weights]
    by_remainder = sorted(range(len(parts)), key=lambda rank: -(count * weights[rank] % total_weight))
    for rank in by_remainder[: count - sum(parts)]:
        parts[rank] += 1
    return tuple(parts)


def apportion_in_units(count: int, unit: int, shares: Sequence[float]) -> list[int]:
    """As `apportion`, but each part starts at a multiple of `unit`."""
    edges = [min(count, units * unit) for units in accumulate(apportion(-(-count // unit), shares), initial=0)]
    return [stop - start for start, stop in pairwise(edges)]
