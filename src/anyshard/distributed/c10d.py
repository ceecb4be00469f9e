"""The transport for any device and any hosts: torch.distributed."""

import atexit
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import timedelta
from functools import partial
from itertools import accumulate

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard.distributed.collectives import Routes, Transport
from anyshard.distributed.failures import POLL_SECONDS

# Only sums of these are left to the back end. Gloo's max drops NaN, and it rounds half floats at every hop.
_SUMMED_NATIVELY = (torch.float32, torch.float64, torch.int32, torch.int64)
# Below this, gloo's ring takes longer than one exchange of everything.
_RING_BYTES = 1 << 14
# Aliases of the tensors that the back end has not yet let go of.
_held_by_backend: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()


class C10d(Transport):
    """Runs collectives on a process group. It holds the group weakly, so that torch can still destroy it."""

    def __init__(self, group: dist.ProcessGroup, poll: Callable[[], None]) -> None:
        """`poll` runs now and then during a wait, and may raise."""
        self._group = weakref.ref(group)
        self._poll = poll
        self.rank, self.size = group.rank(), group.size()

    @property
    def group(self) -> dist.ProcessGroup:
        return live_group(self._group)

    def all_reduce(self, data: Tensor, op: str) -> None:
        if op == "sum" and data.dtype in _SUMMED_NATIVELY and (data.nbytes > _RING_BYTES or not data.is_cpu):
            self.start_sum(data)()
        else:
            super().all_reduce(data, op)

    def start_sum(self, data: Tensor) -> Callable[[], object]:
        return partial(self._wait, dist.all_reduce(_tracked_alias(data), group=self.group, async_op=True), data)

    def broadcast(self, data: Tensor, source: int) -> None:
        self._wait(dist.broadcast(_as_bytes(data), group=self.group, group_src=source, async_op=True), data)

    def all_gather(self, data: Tensor, counts: Sequence[int], purpose: str = "all_gather") -> Tensor:
        if self._is_nccl(data) and len(set(counts)) == 1 and len(data):
            result = data.new_empty(sum(counts))
            dist.all_gather_into_tensor(_as_bytes(result), _as_bytes(data), self.group)
            return result
        # A back end's own all-gather needs equal sizes.
        return self.start_exchange(data, Routes([0] * self.size, [len(data)] * self.size, counts))()

    def all_to_all(
        self, data: Tensor, sent: Sequence[int], received: Sequence[int], purpose: str = "all_to_all"
    ) -> Tensor:
        return self._start_all_to_all(data, sent, received)()

    def start_exchange(self, data: Tensor, routes: Routes) -> Callable[[], Tensor]:
        if list(routes.starts) == [0, *accumulate(routes.sent)][:-1] and sum(routes.sent) == len(data):
            return self._start_all_to_all(data, routes.sent, routes.received)
        parts = [data.narrow(0, start, count) for start, count in zip(routes.starts, routes.sent)]
        if not self._is_nccl(data):  # gloo sends unequal parts only from one tensor
            return self._start_all_to_all(torch.cat(parts), routes.sent, routes.received)
        result = data.new_empty(sum(routes.received))
        inputs, outputs = list(map(_as_bytes, parts)), list(map(_as_bytes, result.split(list(routes.received))))
        return partial(self._result, dist.all_to_all(outputs, inputs, self.group, async_op=True), result, data)

    def _is_nccl(self, data: Tensor) -> bool:
        return data.is_cuda and "cuda:nccl" in dist.get_backend_config(self.group)

    def _start_all_to_all(self, data: Tensor, sent: Sequence[int], received: Sequence[int]) -> Callable[[], Tensor]:
        result = data.new_empty(sum(received))
        width = data.element_size()
        bytes_in = [count * width for count in received]
        bytes_out = [count * width for count in sent]
        work = dist.all_to_all_single(
            _as_bytes(result), _as_bytes(data), bytes_in, bytes_out, self.group, async_op=True
        )
        return partial(self._result, work, result, data)

    def _result(self, work: dist.Work, result: Tensor, data: Tensor) -> Tensor:
        self._wait(work, data)
        return result

    def _wait(self, work: dist.Work, data: Tensor) -> None:
        # On a GPU it is the stream that waits, and not this thread.
        while data.is_cpu and not work.is_completed():
            with suppress(RuntimeError):  # the time is up, or else the last wait raises the same again
                work.wait(timedelta(seconds=POLL_SECONDS))
            if not work.is_completed():
                self._poll()
        work.wait()


def live_group(reference: "weakref.ref[dist.ProcessGroup]") -> dist.ProcessGroup:
    group = reference()
    if group is None:
        raise RuntimeError("this mesh's process group has been destroyed")
    return group


def _as_bytes(flat: Tensor) -> Tensor:
    # A tensor of under two elements counts as contiguous with any stride, which `view` refuses.
    return _tracked_alias(flat.as_strided(flat.shape, (1,)).view(torch.uint8))


def _tracked_alias(tensor: Tensor) -> Tensor:
    """Returns an alias to give to the back end. Nothing else holds it, so its end shows that the back end is done."""
    alias = tensor.detach()
    _held_by_backend[id(alias)] = alias
    return alias


@atexit.register
def _wait_for_backend() -> None:
    """Briefly delays exit until the back end has let go of all tensors.

    Gloo's threads take the GIL to drop a finished call's tensors, and abort if Python has begun to exit.
    """
    deadline = time.monotonic() + 2
    while _held_by_backend and time.monotonic() < deadline:
        time.sleep(0.02)
