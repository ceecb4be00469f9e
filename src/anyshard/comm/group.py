"""The ranks along one mesh axis, and their collectives."""

from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor

from anyshard.comm.c10d import C10d
from anyshard.comm.reductions import COMBINE
from anyshard.comm.tracing import record


class Group:
    """Counts are in elements, and may be zero. Results that are returned are flat, in rank order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self._c10d = C10d(group)

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> None:
        if op not in COMBINE:
            raise ValueError(f"op must be one of {tuple(COMBINE)}, not {op!r}")
        if self.size > 1:
            record("all_reduce", self.size, tensor.nbytes)
            self._c10d.all_reduce(flat := _flat(tensor), op)
            _write_back(tensor, flat)

    def broadcast(self, tensor: Tensor, source: int) -> None:
        if self.size > 1:
            record("broadcast", self.size, tensor.nbytes * (self.rank == source))
            self._c10d.broadcast(flat := _flat(tensor), source)
            _write_back(tensor, flat)

    def all_gather(self, tensor: Tensor, counts: Sequence[int]) -> Tensor:
        if self.size == 1:
            return _flat(tensor).clone()
        record("all_gather", self.size, tensor.nbytes)
        return self._c10d.all_gather(_flat(tensor), counts)

    def reduce_scatter(self, tensor: Tensor, counts: Sequence[int], op: str = "sum") -> Tensor:
        if self.size == 1:
            return _flat(tensor).clone()
        record("reduce_scatter", self.size, tensor.nbytes - counts[self.rank] * tensor.element_size())
        return self._c10d.reduce_scatter(_flat(tensor), counts, op)

    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        if self.size == 1:
            return _flat(tensor).clone()
        record("all_to_all", self.size, tensor.nbytes - sent[self.rank] * tensor.element_size())
        return self._c10d.all_to_all(_flat(tensor), sent, received)


def _flat(tensor: Tensor) -> Tensor:
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)


def _write_back(tensor: Tensor, flat: Tensor) -> None:
    if flat.data_ptr() != tensor.data_ptr():
        tensor.detach().copy_(flat.view(tensor.shape))
