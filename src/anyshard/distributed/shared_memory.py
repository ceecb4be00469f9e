"""The transport for CPU tensors on one host: shared memory."""

import os
import secrets
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from anyshard._buffers import allocate
from anyshard.distributed.collectives import Routes, Transport
from anyshard.system import environment
from anyshard.transport.groups import broadcast_routes, new_channel_file

if sys.platform == "linux":
    from anyshard._native import Channel, Route

# The dtypes that the channel sums, with the labels of those calls.
_SUM_LABELS = {
    dtype: f"all_reduce sum of {dtype}"
    for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64)
}
_YIELD_SECONDS = 0.02
_CHANNELS = 2  # for the caller, and for the background thread


class SharedMemory(Transport):
    """Collectives through a native channel. Those in the background have a second one, and a thread."""

    def __init__(
        self,
        rank: int,
        size: int,
        cores_per_rank: int,
        channel: "Channel",
        background: "Channel | None" = None,
    ) -> None:
        self.rank, self.size, self.channel = rank, size, channel
        self.background = SharedMemory(rank, size, cores_per_rank, background) if background else None
        self._thread = ThreadPoolExecutor(1, "anyshard")
        self._cores_per_rank = cores_per_rank
        self._last: Future[None] | None = None

    @property
    def native(self) -> "Channel":
        return self.channel

    def has_lost_a_rank(self) -> bool:
        return any(map(self.channel.has_ended, range(self.size)))

    def sum_directly(self, tensor: Tensor) -> bool:
        """All-reduces a contiguous tensor of any shape. Returns False if the channel cannot sum its dtype."""
        if tensor.dtype not in _SUM_LABELS:
            return False
        self.channel.all_reduce(_SUM_LABELS[tensor.dtype], tensor)
        return True

    def all_reduce(self, data: Tensor, op: str) -> None:
        if op != "sum" or not self.sum_directly(data):
            super().all_reduce(data, op)

    def start_sum(self, data: Tensor) -> Callable[[], object]:
        assert self.background is not None
        return self._start(self.background.all_reduce, data, "sum")

    def start_agreed_sum(self, data: Tensor) -> Callable[[], object]:
        assert self.background is not None
        if not self._would_wait():
            return self.start_sum(data)
        self.background.all_reduce(data, "sum")  # which saves waking the thread
        return lambda: None

    def start_exchange(self, data: Tensor, routes: Routes) -> Callable[[], Tensor]:
        assert self.background is not None
        # Made on this thread: malloc keeps the memory of each thread apart, and the caller could not reuse it.
        result = allocate((sum(routes.received),), data.dtype)
        return self._start(self.background._exchange_into, result, "exchange", data, routes)

    def _start(self, collective: Callable[..., Any], *args: Any) -> Callable[[], Any]:
        would_wait = self._would_wait()
        started = self._thread.submit(collective, *args)
        self._last = _ending_of(started)
        if would_wait:  # with a limit, because a peer may need this rank for something else before it gets here
            wait([self._last], _YIELD_SECONDS)
        return started.result

    def _would_wait(self) -> bool:
        """Whether the thread is idle and has no spare core, so that it and its caller would only slow each other."""
        return (self._last is None or self._last.done()) and self._cores_per_rank <= torch.get_num_threads()

    def broadcast(self, data: Tensor, source: int) -> None:
        routes = broadcast_routes(self.rank, self.size, source, data.nbytes)
        self.channel.all_to_all(f"broadcast from rank {source} of {data.dtype}", data, data, routes)

    def all_gather(self, data: Tensor, counts: Sequence[int], purpose: str = "all_gather") -> Tensor:
        return self._exchange(purpose, data, [0] * self.size, [len(data)] * self.size, counts)

    def all_to_all(
        self, data: Tensor, sent: Sequence[int], received: Sequence[int], purpose: str = "all_to_all"
    ) -> Tensor:
        if sum(sent) != len(data):
            raise ValueError(f"{purpose} cannot send {sent} of {len(data)} elements")
        return self._exchange(purpose, data, [0, *accumulate(sent)][:-1], sent, received)

    def _exchange(
        self, purpose: str, data: Tensor, starts: Sequence[int], sent: Sequence[int], received: Sequence[int]
    ) -> Tensor:
        """Sends each rank `sent` elements of `data` from its start, and returns what all ranks sent here."""
        return self._exchange_into(data.new_empty(sum(received)), purpose, data, Routes(starts, sent, received))

    def _exchange_into(self, result: Tensor, purpose: str, data: Tensor, routes: Routes) -> Tensor:
        width = data.element_size()
        in_bytes = [
            Route(start=start * width, sent=outgoing * width, received=incoming * width)
            for start, outgoing, incoming in zip(*routes)
        ]
        self.channel.all_to_all(f"{purpose} of {data.dtype}", data, result, in_bytes)
        return result


def _ending_of(task: Future[Any]) -> Future[None]:
    """A future that ends with the task, and does not keep its result alive."""
    ending: Future[None] = Future()
    task.add_done_callback(lambda _: ending.set_result(None))
    return ending


def connect(
    rank: int,
    host: range,
    cores_per_rank: int,
    all_gather_json: Callable[[Any], list[Any]],
    poll: Callable[[], None],
) -> SharedMemory | None:
    """Every rank calls this, with the ranks of its own host. `poll` runs now and then during a wait.

    It returns None to a rank that is alone on its host, and to all of a host's ranks if it fails on one.
    The files have no name, so nothing outlives the ranks. The others open the first rank's through /proc.
    """
    size = len(host)
    is_possible = sys.platform == "linux" and environment.allows_shared_memory() and 1 < size <= Channel.MAX_RANKS
    with ExitStack() as files:
        offers: list[tuple[str, str]] = []
        with suppress(OSError):
            if is_possible and rank == host.start:
                offers = [_offer(size, files) for _ in range(_CHANNELS)]
        offers = all_gather_json(offers)[host.start]
        descriptors = []
        with suppress(OSError):
            for path, nonce in offers if is_possible else ():
                descriptors.append(_open(path, nonce, size))
        all_gather_json(None)  # the first rank keeps its files open until all have tried them
    # Only now, as closing any descriptor of a file drops this process's lock on it.
    channels = []
    with suppress(RuntimeError):
        for descriptor in descriptors:
            channel = Channel(
                descriptor,
                rank=host.index(rank),
                size=size,
                first_rank=host.start,
                spins=cores_per_rank > 0,
                timeout_seconds=environment.timeout_seconds(),
                poll=poll,
            )
            channels.append(channel)
    if not all(all_gather_json(len(channels) == _CHANNELS)[host.start : host.stop]):
        return None
    return SharedMemory(host.index(rank), size, cores_per_rank, *channels)


def _offer(size: int, files: ExitStack) -> tuple[str, str]:
    """Makes a channel's file. Returns a path to it, and the nonce at its end that proves it is the right one."""
    descriptor, nonce, end = new_channel_file(size), secrets.token_hex(16), Channel.file_bytes(size)
    files.callback(os.close, descriptor)
    os.pwrite(descriptor, nonce.encode(), end)
    return f"/proc/{os.getpid()}/fd/{descriptor}", nonce


def _open(path: str, nonce: str, size: int) -> int:
    # With separate process namespaces, the path may be some other program's file.
    if not os.readlink(path).startswith("/memfd:anyshard"):
        raise FileNotFoundError(path)
    descriptor = os.open(path, os.O_RDWR)
    if os.pread(descriptor, len(nonce), Channel.file_bytes(size)) != nonce.encode():
        os.close(descriptor)
        raise FileNotFoundError(path)
    return descriptor
