"""What a user asks of planning."""

from collections.abc import Sequence
from typing import NamedTuple


class Wish(NamedTuple):
    split: str
    shares: Sequence[float] | None  # None to find the best
    cache_bytes: int
    cache_bits: int


def check_split(split: str) -> None:
    if split not in ("auto", "tensor", "layers"):
        raise ValueError(f'split must be "auto", "tensor" or "layers", not {split!r}')
