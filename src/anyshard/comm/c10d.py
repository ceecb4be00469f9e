"""The transport for any device and any hosts: torch.distributed."""

import atexit
import time
import weakref
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard.comm.transport import Transport

# Only sums of these are left to the back end. Gloo's max drops NaN, and it rounds half floats at every hop.
_SUMMED_NATIVELY = (torch.float32, torch.float64, torch.int32, torch.int64)
# Below this, gloo's ring takes longer than one exchange of everything.
_RING_BYTES = 1 << 14
_lent: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class C10d(Transport):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = weakref.ref(group)
        self.rank, self.size = group.rank(), group.size()

    @property
    def group(self) -> dist.ProcessGroup:
        if (group := self._group()) is None:
            raise RuntimeError("this mesh's process group has been destroyed")
        return group

    def all_reduce(self, data: Tensor, op: str) -> None:
        if op == "sum" and data.dtype in _SUMMED_NATIVELY and (data.nbytes > _RING_BYTES or not data.is_cpu):
            dist.all_reduce(_lend(data), group=self.group)
        else:
            super().all_reduce(data, op)

    def start_sum(self, data: Tensor) -> Callable[[], object]:
        return dist.all_reduce(_lend(data), group=self.group, async_op=True).wait

    def broadcast(self, data: Tensor, source: int) -> None:
        dist.broadcast(_as_bytes(data), group=self.group, group_src=source)

    def all_gather(self, data: Tensor, counts: Sequence[int], purpose: str = "all_gather") -> Tensor:
        # Gloo's own all-gather needs equal sizes.
        return self.all_to_all(torch.cat([data] * self.size), [len(data)] * self.size, counts)

    def all_to_all(
        self, data: Tensor, sent: Sequence[int], received: Sequence[int], purpose: str = "all_to_all"
    ) -> Tensor:
        result, width = data.new_empty(sum(received)), data.element_size()
        bytes_in, bytes_out = ([count * width for count in counts] for counts in (received, sent))
        dist.all_to_all_single(_as_bytes(result), _as_bytes(data), bytes_in, bytes_out, group=self.group)
        return result


def _as_bytes(flat: Tensor) -> Tensor:
    # A tensor of under two elements counts as contiguous with any stride, which `view` refuses.
    return _lend(flat.as_strided(flat.shape, (1,)).view(torch.uint8))


def _lend(tensor: Tensor) -> Tensor:
    """An alias that lives for as long as the back end holds it."""
    alias = tensor.detach()
    _lent[id(alias)] = alias
    return alias


@atexit.register
def _await_returns() -> None:
    """Gloo's threads take the GIL to drop a finished call's tensors, and abort if Python has begun to exit."""
    deadline = time.monotonic() + 2
    while _lent and time.monotonic() < deadline:
        time.sleep(0.02)
