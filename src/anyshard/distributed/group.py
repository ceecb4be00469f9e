"""The ranks along one mesh axis, and their collectives."""

import json
import socket
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from anyshard import _torch
from anyshard._buffers import check_storage
from anyshard.distributed import hierarchy, shared_memory
from anyshard.distributed.board import Board
from anyshard.distributed.c10d import C10d, live_group
from anyshard.distributed.collectives import Routes, Transport
from anyshard.distributed.failures import Failures
from anyshard.distributed.reduce_ops import REDUCE_OPS
from anyshard.distributed.tracing import is_tracing, record
from anyshard.distributed.turns import Turn
from anyshard.transport import sockets
from anyshard.transport.hosts import Location, cores_per_rank, own_location, ranks_by_host

Result = TypeVar("Result")


class Group:
    """Runs collectives among the ranks of one axis, by the fastest transport that they can all use.

    Counts are in elements, and may be zero. Results that are returned are flat, in rank order.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        store = partial(_store_of, weakref.ref(group))
        self.failures = Failures(Board(store, "failures"), self.size, partial(_has_lost_a_rank, weakref.ref(self)))
        self.turn = Turn(self.failures, Board(store, "threads"))
        self._c10d = C10d(group, self.failures.poll)

    @property
    def process_group(self) -> dist.ProcessGroup:
        return self._c10d.group

    @cached_property
    def locations(self) -> list[Location]:
        """Of each rank. The first collective on the CPU finds them."""
        return list(map(Location._make, self._gather_for_set_up(own_location(dist.get_rank()))))

    @cached_property
    def shared_memory(self) -> shared_memory.SharedMemory | None:
        """The transport among the ranks of this rank's host, if there are several and they can use it."""
        host = next(each for each in ranks_by_host(self.locations) if self.rank in each)
        cores = cores_per_rank(self.locations, self.rank)
        return shared_memory.connect(self.rank, host, cores, self._gather_for_set_up, self.failures.poll)

    @cached_property
    def _cpu_transport(self) -> Transport:
        local, hosts = self.shared_memory, ranks_by_host(self.locations)
        if len(hosts) == 1:
            return local or self._c10d
        # Where shared memory has failed, each rank counts as a host.
        is_shared = self._gather_for_set_up(local is not None)
        parts: list[range] = []
        for host in hosts:
            parts += [host] if is_shared[host.start] else [range(rank, rank + 1) for rank in host]
        return hierarchy.connect(self._c10d, self.locations, parts, local, self._gather_for_set_up, self.failures.poll)

    @property
    def uses_only_shared_memory(self) -> bool:
        return self.size == 1 or isinstance(self._cpu_transport, shared_memory.SharedMemory)

    @property
    def network(self) -> Any:
        """The native all-gather between hosts, or None if there is one host or it could not be set up."""
        return self._cpu_transport.network if isinstance(self._cpu_transport, hierarchy.Hierarchy) else None

    def _gather_for_set_up(self, value: Any) -> list[Any]:
        return gather_values([self._c10d], torch.device("cpu"), value)

    def open_sockets(self, pairs: Sequence[sockets.Pair]) -> dict[sockets.Pair, socket.socket] | None:
        """Every rank calls this with the same pairs, and gets its own ends. If one connection fails, all get None."""
        with self.turn:
            return sockets.connect(self.rank, pairs, self.locations, self._gather_for_set_up)

    def _record_and_route(self, kind: str, tensor: Tensor, bytes_sent: int) -> Transport:
        """Adds a collective to any open trace, and returns the transport that will carry it."""
        record(kind, self.size, bytes_sent)
        return self._cpu_transport if tensor.is_cpu else self._c10d

    @_torch.never_compiled
    def all_reduce(self, tensor: Tensor, op: str = "sum") -> None:
        if op not in REDUCE_OPS:
            raise ValueError(f"op must be one of {tuple(REDUCE_OPS)}, not {op!r}")
        if self.size == 1:
            return
        is_plain_sum = op == "sum" and tensor.is_contiguous() and not tensor.is_neg()
        with self.turn:
            transport = self._record_and_route("all_reduce", tensor, tensor.nbytes)
            # Decoding sums small tensors often, so this path avoids even making a flat view.
            if is_plain_sum and type(transport) is shared_memory.SharedMemory and transport.sum_directly(tensor):
                return
            flat = _flat(tensor)
            transport.all_reduce(flat, op)
        _write_back(tensor, flat)

    def start_sum(self, flat: Tensor, is_agreed: bool = False) -> Callable[[], object]:
        """Begins an all-reduce in the background, and returns a function that waits for it.

        `is_agreed` says that all ranks have begun it, or are about to.
        """
        if self.size == 1 or not len(flat):
            return lambda: None
        with self.turn:
            transport = self._record_and_route("all_reduce", flat, flat.nbytes)
            wait = transport.start_agreed_sum(flat) if is_agreed else transport.start_sum(flat)
        return partial(self._finish, wait)

    def start_exchange(self, kind: str, flat: Tensor, routes: Routes) -> Callable[[], Tensor]:
        """Begins to send each rank a part of `flat`. The function waits for what all ranks have sent here.

        `kind` is its name in a trace.
        """
        if self.size == 1:
            return lambda: flat.narrow(0, routes.starts[0], routes.sent[0])
        bytes_sent = (sum(routes.sent) - routes.sent[self.rank]) * flat.element_size()
        with self.turn:
            wait = self._record_and_route(kind, flat, bytes_sent).start_exchange(flat, routes)
        return partial(self._finish, wait)

    def _finish(self, wait: Callable[[], Result]) -> Result:
        try:
            return wait()
        except RuntimeError:
            self.failures.check()  # which raises the cause, if a rank has reported one
            raise

    @_torch.never_compiled
    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size == 1:
            return
        bytes_sent = tensor.nbytes if self.rank == source else 0
        flat = _flat(tensor)
        with self.turn:
            self._record_and_route("broadcast", tensor, bytes_sent).broadcast(flat, source)
        _write_back(tensor, flat)

    @_torch.never_compiled
    def all_gather(self, tensor: Tensor, counts: Sequence[int]) -> Tensor:
        flat = _flat(tensor)
        if self.size == 1:
            return flat.clone()
        with self.turn:
            return self._record_and_route("all_gather", tensor, tensor.nbytes).all_gather(flat, counts)

    @_torch.never_compiled
    def run_native(self, run: Callable[[Any], list[int]]) -> None:
        """Runs native code that makes all-gathers of floats, and that returns how many floats it sent in each.

        It is given the native channel or network, or else a function that gathers.
        """
        with self.turn:
            try:
                sent = run(self._cpu_transport.native or self._gather_floats)
            except MemoryError:  # between two of its collectives, where no other rank could tell
                self.failures.give_up(f"rank {dist.get_rank()} ran out of memory")
        for count in sent if is_tracing() else ():
            record("all_gather", self.size, count * torch.float32.itemsize)

    def _gather_floats(self, own: bytearray, counts: list[int]) -> Tensor:
        return self._cpu_transport.all_gather(torch.from_numpy(np.frombuffer(own, np.float32)), counts)

    @_torch.never_compiled
    def reduce_scatter(self, tensor: Tensor, counts: Sequence[int], op: str = "sum") -> Tensor:
        flat = _flat(tensor)
        if self.size == 1:
            return flat.clone()
        bytes_sent = tensor.nbytes - counts[self.rank] * tensor.element_size()
        with self.turn:
            return self._record_and_route("reduce_scatter", tensor, bytes_sent).reduce_scatter(flat, counts, op)

    @_torch.never_compiled
    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        flat = _flat(tensor)
        if self.size == 1:
            return flat.clone()
        bytes_sent = tensor.nbytes - sent[self.rank] * tensor.element_size()
        with self.turn:
            return self._record_and_route("all_to_all", tensor, bytes_sent).all_to_all(flat, sent, received)


def _store_of(reference: "weakref.ref[dist.ProcessGroup]") -> dist.Store:
    """The store is not kept, since it holds a port or a file that must be free once torch destroys the group."""
    return live_group(reference).get_group_store()


def _has_lost_a_rank(reference: "weakref.ref[Group]") -> bool:
    """Only shared memory can tell without a collective, and only once it has been set up."""
    transport = vars(reference()).get("shared_memory")
    return transport is not None and transport.has_lost_a_rank()


@_torch.never_compiled
def gather_values(axes: Sequence[Group | Transport], device: torch.device, value: Any) -> list[Any]:
    """Returns every rank's value, in row-major order. It travels as JSON, so that no rank runs another's code."""
    own_line = json.dumps(value).encode() + b"\n"
    data = torch.frombuffer(bytearray(own_line), dtype=torch.uint8).to(device)
    for axis in reversed(axes):
        counts = axis.all_gather(torch.tensor([len(data)], device=device), [1] * axis.size)
        data = axis.all_gather(data, counts.tolist())
    return [json.loads(line) for line in data.cpu().numpy().tobytes().splitlines()]


def _flat(tensor: Tensor) -> Tensor:
    check_storage(tensor)
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)


def _write_back(tensor: Tensor, flat: Tensor) -> None:
    """Copies a result into `tensor`, unless `flat` is a view of it."""
    if flat.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(flat.view(tensor.shape))
