"""Divides attention heads among ranks.

A model's attention code expects equal groups of query heads, and its cache needs a head to count tokens by. So a
rank pads its query heads with zeros up to equal groups, and a rank with no heads runs one head of zeros.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

from anyshard.layout.shares import apportion


class HeadSizes(NamedTuple):
    query_heads: int
    kv_heads: int
    head_dim: int


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads."""

    head_dim: int
    query: range
    kv: range
    queries_per_kv: int  # after padding
    first: int  # the place of the first real query head among the padded ones

    @property
    def padded_kv(self) -> int:
        return max(len(self.kv), 1)

    @property
    def padded_query(self) -> int:
        return self.padded_kv * self.queries_per_kv


def divide_heads(head_dim: int, query_heads: int, queries_per_kv: int, shares: Sequence[float]) -> list[Heads]:
    """Gives each rank its share of the query heads, and the KV heads that those read."""
    edges = [0, *accumulate(apportion(query_heads, shares))]
    return [_heads_for(range(start, stop), head_dim, queries_per_kv) for start, stop in pairwise(edges)]


def _heads_for(query: range, head_dim: int, queries_per_kv: int) -> Heads:
    if not query:
        return Heads(head_dim, query, kv=range(0), queries_per_kv=1, first=0)
    kv = range(query.start // queries_per_kv, query[-1] // queries_per_kv + 1)
    readers = [min(query.stop, (head + 1) * queries_per_kv) - max(query.start, head * queries_per_kv) for head in kv]
    return Heads(head_dim, query, kv, queries_per_kv=max(readers), first=max(readers) - readers[0])
