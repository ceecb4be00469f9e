"""The transport for CPU tensors on several hosts: shared memory within each, and the network between them.

A host's first rank is its leader, and speaks for it. Small messages take the native `Network`, and bulk data gloo.
"""

import secrets
import sys
import weakref
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from datetime import timedelta
from itertools import combinations
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard import _torch
from anyshard.distributed.c10d import C10d
from anyshard.distributed.collectives import Routes, Transport
from anyshard.distributed.reduce_ops import reduce_rows, widened
from anyshard.distributed.shared_memory import SharedMemory
from anyshard.system import environment
from anyshard.transport import sockets
from anyshard.transport.hosts import Location, cores_per_rank

if sys.platform == "linux":
    from anyshard._native import Channel, Host, Network

# Up to this many bytes of all ranks together, a collective is one all-gather on the native network.
_SMALL_BYTES = 1 << 18
# The leaders' own process groups, which end with the group that they serve.
_leader_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, list[dist.ProcessGroup]] = weakref.WeakKeyDictionary()


@dataclass
class Hierarchy(Transport):
    rank: int
    size: int
    hosts: list[range]
    everyone: C10d
    local: SharedMemory | None  # None if this rank is alone on its host
    leaders: C10d | None  # None unless this rank is one
    network: "Network | None"  # None if its sockets could not be opened
    background: "Hierarchy | None" = None  # for `start_sum`, unless every rank is alone on its host
    _thread: ThreadPoolExecutor = field(default_factory=lambda: ThreadPoolExecutor(1, "anyshard"))

    @property
    def native(self) -> "Network | None":
        return self.network

    def _host_of(self, rank: int) -> range:
        return next(host for host in self.hosts if rank in host)

    def _is_small(self, count: int, like: Tensor) -> bool:
        return self.network is not None and count * like.element_size() <= _SMALL_BYTES

    def all_reduce(self, data: Tensor, op: str) -> None:
        count = len(data)
        if self._is_small(count * self.size, data):
            rows = self.all_gather(data, [count] * self.size, f"all_reduce {op}").view(self.size, count)
            data.copy_(reduce_rows(rows, op))
            return
        # A host's own sum of half floats must not be rounded, and could overflow.
        total = data if len(self.hosts) == self.size else widened(data)
        if self.local:
            self.local.all_reduce(total, op)
        if self.leaders:
            self.leaders.all_reduce(total, op)
        if self.local:
            self.local.broadcast(total, 0)
        if total is not data:
            data.copy_(total)

    def start_sum(self, data: Tensor) -> Callable[[], object]:
        if self.background is None:
            return self.everyone.start_sum(data)
        return self._thread.submit(self.background.all_reduce, data, "sum").result

    def start_exchange(self, data: Tensor, routes: Routes) -> Callable[[], Tensor]:
        return self.everyone.start_exchange(data, routes)

    def broadcast(self, data: Tensor, source: int) -> None:
        if self._is_small(len(data), data):
            counts = [len(data) if rank == source else 0 for rank in range(self.size)]
            data.copy_(self.all_gather(data[: counts[self.rank]], counts, f"broadcast from rank {source}"))
            return
        source_host = self._host_of(source)
        if self.local and self.rank in source_host:
            self.local.broadcast(data, source_host.index(source))
        if self.leaders:
            self.leaders.broadcast(data, self.hosts.index(source_host))
        if self.local and self.rank not in source_host:
            self.local.broadcast(data, 0)

    def all_gather(self, data: Tensor, counts: Sequence[int], purpose: str = "all_gather") -> Tensor:
        if self.network and self._is_small(sum(counts), data):
            result, width = data.new_empty(sum(counts)), data.element_size()
            self.network.all_gather(f"{purpose} of {data.dtype}", data, result, [count * width for count in counts])
            return result
        if self.local:
            data = self.local.all_gather(data, [counts[rank] for rank in self._host_of(self.rank)], purpose)
        if self.leaders:
            result = self.leaders.all_gather(data, [sum(counts[rank] for rank in host) for host in self.hosts])
        else:
            result = data.new_empty(sum(counts))
        if self.local:
            self.local.broadcast(result, 0)
        return result

    def all_to_all(
        self, data: Tensor, sent: Sequence[int], received: Sequence[int], purpose: str = "all_to_all"
    ) -> Tensor:
        if self.local is None:
            return self.everyone.all_to_all(data, sent, received)
        host = self._host_of(self.rank)
        near = slice(host.start, host.stop)
        before, within, after = data.split([sum(sent[: host.start]), sum(sent[near]), sum(sent[host.stop :])])
        far_sent, far_received = (
            [0 if rank in host else count for rank, count in enumerate(counts)] for counts in (sent, received)
        )
        from_near = self.local.all_to_all(within, sent[near], received[near], purpose)
        from_far = self.everyone.all_to_all(torch.cat([before, after]), far_sent, far_received)
        edge = sum(received[: host.start])
        return torch.cat([from_far[:edge], from_near, from_far[edge:]])


def connect(
    everyone: C10d,
    locations: Sequence[Location],
    hosts: list[range],
    local: SharedMemory | None,
    all_gather_json: Callable[[Any], list[Any]],
    poll: Callable[[], None],
) -> Hierarchy:
    """Every rank calls this. `hosts` are the runs of ranks that share memory, as this rank's do through `local`."""
    rank, size = everyone.rank, everyone.size
    network = _connect_network(rank, locations, hosts, local, all_gather_json, poll)
    if len(hosts) == size:
        return Hierarchy(rank, size, hosts, everyone, None, everyone, network)
    # Collectives pair up by their order, so the thread that sums in the background needs a group of its own.
    name = all_gather_json(secrets.token_hex(8))[0]
    leaders, in_background = (_join_leaders(everyone, hosts, f"anyshard/{name}/{use}", poll) for use in "ab")
    background = Hierarchy(rank, size, hosts, everyone, local and local.background, in_background, None)
    return replace(background, local=local, leaders=leaders, network=network, background=background)


def _join_leaders(everyone: C10d, hosts: list[range], name: str, poll: Callable[[], None]) -> C10d | None:
    leaders = [host.start for host in hosts]
    if everyone.rank not in leaders:
        return None
    store, timeout = dist.PrefixStore(name, everyone.group.get_group_store()), environment.timeout_seconds()
    group = _torch.gloo_group(store, leaders.index(everyone.rank), len(leaders), timedelta(seconds=timeout))
    _leader_groups.setdefault(everyone.group, []).append(group)
    return C10d(group, poll)


def _connect_network(
    rank: int,
    locations: Sequence[Location],
    hosts: list[range],
    local: SharedMemory | None,
    all_gather_json: Callable[[Any], list[Any]],
    poll: Callable[[], None],
) -> "Network | None":
    if not all(all_gather_json(sys.platform == "linux")):
        return None
    ends = sockets.connect(rank, list(combinations([host.start for host in hosts], 2)), locations, all_gather_json)
    if ends is None:
        return None
    descriptors = {peer: end.fileno() for pair, end in ends.items() for peer in pair if peer != rank}
    described = [
        Host(name=str(locations[host.start]), ranks=len(host), socket=descriptors.get(host.start, -1)) for host in hosts
    ]
    channel: Channel | None = local.channel if local else None
    spins, timeout = cores_per_rank(locations, rank) > 0, environment.timeout_seconds()
    network = Network(channel, rank=rank, hosts=described, spins=spins, timeout_seconds=timeout, poll=poll)
    for end in ends.values():
        end.close()
    return network
