"""Dividing work in given proportions."""

from collections.abc import Sequence
from fractions import Fraction


def check_shares(shares: Sequence[float] | None, ranks: int) -> list[float]:
    shares = [1.0] * ranks if shares is None else [float(share) for share in shares]
    if len(shares) != ranks:
        raise ValueError(f"shares needs one number for each of the {ranks} rank(s), not {shares}")
    apportion(0, shares)
    return shares


def apportion(count: int, shares: Sequence[float]) -> tuple[int, ...]:
    """Whole parts of `count` in proportion to `shares`. Leftovers go by largest remainder, then by rank."""
    if not all(0 <= share < float("inf") for share in shares) or not any(shares):
        raise ValueError(f"shares must be finite and not negative, and one must be positive: got {shares}")
    exact = [Fraction(share) for share in shares]
    quotas = [count * share / sum(exact) for share in exact]
    parts = [int(quota) for quota in quotas]
    for rank in sorted(range(len(parts)), key=lambda rank: parts[rank] - quotas[rank])[: count - sum(parts)]:
        parts[rank] += 1
    return tuple(parts)
