"""The ranks along one mesh axis, and their collectives."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard._buffers import check_storage
from anyshard.comm import shared
from anyshard.comm.c10d import C10d
from anyshard.comm.reductions import REDUCE_OPS
from anyshard.comm.tracing import record
from anyshard.comm.transport import Transport


class Group:
    """Runs collectives among the ranks of one axis, through shared memory if it can and torch.distributed if not.

    Counts are in elements, and may be zero. Results that are returned are flat, in rank order.
    """

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._c10d = C10d(group)

    @cached_property
    def shared_memory(self) -> shared.SharedMemory | None:
        """The shared-memory transport, if all the ranks can use it. The first collective on the CPU sets it up."""
        return shared.connect(self.rank, self.size, partial(gather_values, [self._c10d], torch.device("cpu")))

    def _record_and_route(self, kind: str, tensor: Tensor, bytes_sent: int) -> Transport:
        """Adds a collective to any open trace, and returns the transport that will carry it."""
        record(kind, self.size, bytes_sent)
        if not tensor.is_cpu:
            return self._c10d
        return self.shared_memory or self._c10d

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> None:
        if op not in REDUCE_OPS:
            raise ValueError(f"op must be one of {tuple(REDUCE_OPS)}, not {op!r}")
        if self.size == 1:
            return
        transport = self._record_and_route("all_reduce", tensor, tensor.nbytes)
        is_plain_sum = op == "sum" and tensor.is_contiguous() and not tensor.is_neg()
        # Decoding sums small tensors often, so this path avoids even making a flat view.
        if is_plain_sum and type(transport) is shared.SharedMemory and transport.sum_directly(tensor):
            return
        flat = _flat(tensor)
        transport.all_reduce(flat, op)
        _write_back(tensor, flat)

    def start_sum(self, flat: Tensor) -> Callable[[], object]:
        """Begins an all-reduce in the background, and returns a function that waits for it."""
        if self.size == 1 or not len(flat):
            return lambda: None
        return self._record_and_route("all_reduce", flat, flat.nbytes).start_sum(flat)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size == 1:
            return
        bytes_sent = tensor.nbytes if self.rank == source else 0
        transport = self._record_and_route("broadcast", tensor, bytes_sent)
        flat = _flat(tensor)
        transport.broadcast(flat, source)
        _write_back(tensor, flat)

    def all_gather(self, tensor: Tensor, counts: Sequence[int]) -> Tensor:
        if self.size == 1:
            return _flat(tensor).clone()
        return self._record_and_route("all_gather", tensor, tensor.nbytes).all_gather(_flat(tensor), counts)

    def reduce_scatter(self, tensor: Tensor, counts: Sequence[int], op: str = "sum") -> Tensor:
        if self.size == 1:
            return _flat(tensor).clone()
        bytes_sent = tensor.nbytes - counts[self.rank] * tensor.element_size()
        return self._record_and_route("reduce_scatter", tensor, bytes_sent).reduce_scatter(_flat(tensor), counts, op)

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        if self.size == 1:
            return _flat(tensor).clone()
        bytes_sent = tensor.nbytes - sent[self.rank] * tensor.element_size()
        return self._record_and_route("all_to_all", tensor, bytes_sent).all_to_all(_flat(tensor), sent, received)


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
