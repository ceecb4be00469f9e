"""The hosts of a job, as measured or as a user describes them."""

import math
from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple


class RankSpeed(NamedTuple):
    """While all ranks of its host are working."""

    read: float  # bytes of weights a second, for one token
    compute: float  # multiply-adds a second, for many tokens


class Link(NamedTuple):
    """The default costs nothing."""

    latency: float = 0.0  # seconds, one way
    bandwidth: float = math.inf  # bytes a second, each way

    def seconds(self, nbytes: float) -> float:
        return self.latency + nbytes / self.bandwidth


class Host(NamedTuple):
    name: str
    ranks: list[RankSpeed]
    memory: int  # free bytes
    link: Link  # to the first host


class Hardware:
    def __init__(self, hosts: Sequence[Host]) -> None:
        self.hosts = list(hosts)
        self.speeds = [speed for host in hosts for speed in host.ranks]
        self.host_of = [index for index, host in enumerate(hosts) for _ in host.ranks]
        edges = accumulate((len(host.ranks) for host in hosts), initial=0)
        self.ranks_by_host = [range(start, stop) for start, stop in pairwise(edges)]

    def link(self, ranks: Sequence[int]) -> Link:
        """The worst between any two of these. Two hosts count as having the worse of their links to the first."""
        links = [self.hosts[index].link for index in {self.host_of[rank] for rank in ranks}]
        if len(links) == 1:
            return Link()
        return Link(max(each.latency for each in links), min(each.bandwidth for each in links))
