"""Collectives over torch.distributed, on flat contiguous tensors."""

import weakref
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard.comm.reductions import combine

# Only sums of these are left to the back end. Gloo's max drops NaN, and it rounds half floats at every hop.
_SUMMED_NATIVELY = (torch.float32, torch.float64, torch.int32, torch.int64)
_SMALL_BYTES = 1 << 14


class C10d:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self._rank, self._size = group.rank(), group.size()

    @property
    def group(self) -> dist.ProcessGroup:
        if (group := self._group()) is None:
            raise RuntimeError("this mesh's process group has been destroyed")
        return group

    def all_reduce(self, data: Tensor, op: str) -> None:
        count, size = len(data), self._size
        if data.is_cpu and data.nbytes <= _SMALL_BYTES:  # one exchange, where a ring takes several
            data.copy_(combine(self.all_gather(data, [count] * size).view(size, count), op))
        elif op == "sum" and data.dtype in _SUMMED_NATIVELY:
            dist.all_reduce(data, group=self.group)
        else:
            counts = [count // size + (rank < count % size) for rank in range(size)]
            data.copy_(self.all_gather(self.reduce_scatter(data, counts, op), counts))

    def broadcast(self, data: Tensor, source: int) -> None:
        dist.broadcast(as_bytes(data), group=self.group, group_src=source)

    def all_gather(self, data: Tensor, counts: Sequence[int]) -> Tensor:
        # Gloo's own all-gather needs equal sizes.
        return self.all_to_all(torch.cat([data] * self._size), [len(data)] * self._size, counts)

    def reduce_scatter(self, data: Tensor, counts: Sequence[int], op: str) -> Tensor:
        mine = counts[self._rank]
        return combine(self.all_to_all(data, counts, [mine] * self._size).view(self._size, mine), op)

    def all_to_all(self, data: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor:
        result, width = data.new_empty(sum(received)), data.element_size()
        sizes = [[count * width for count in counts] for counts in (received, sent)]
        dist.all_to_all_single(as_bytes(result), as_bytes(data), *sizes, group=self.group)
        return result


def as_bytes(flat: Tensor) -> Tensor:
    # A tensor of under two elements counts as contiguous with any stride, which `view` refuses.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)
