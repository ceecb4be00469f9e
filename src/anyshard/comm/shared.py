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

from anyshard.comm import settings
from anyshard.comm.cores import within_quota
from anyshard.comm.transport import Transport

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
    """Collectives through a native channel. Sums in the background have a second one, and a thread."""

    def __init__(
        self,
        rank: int,
        size: int,
        cores_per_rank: int,
        channel: "Channel",
        background: "Channel | None" = None,
    ) -> None:
        self.rank, self.size, self.channel = rank, size, channel
        self._background = SharedMemory(rank, size, cores_per_rank, background) if background else None
        self._thread = ThreadPoolExecutor(1, "anyshard")
        self._cores_per_rank = cores_per_rank
        self._last: Future[None] | None = None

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
        assert self._background is not None
        is_idle = self._last is None or self._last.done()
        self._last = self._thread.submit(self._background.all_reduce, data, "sum")
        # With no core to spare, the thread and its caller would only slow each other. The wait has a limit,
        # because a peer may need this rank for something else before it gets here.
        if is_idle and self._cores_per_rank <= torch.get_num_threads():
            wait([self._last], _YIELD_SECONDS)
        return self._last.result

    def broadcast(self, data: Tensor, source: int) -> None:
        routes = [Route(start=0, sent=0, received=0)] * self.size
        if self.rank == source:
            for peer in range(self.size):
                if peer != source:
                    routes[peer] = Route(start=0, sent=data.nbytes, received=0)
        else:
            routes[source] = Route(start=0, sent=0, received=data.nbytes)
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
        result, width = data.new_empty(sum(received)), data.element_size()
        routes = [
            Route(start=start * width, sent=outgoing * width, received=incoming * width)
            for start, outgoing, incoming in zip(starts, sent, received)
        ]
        self.channel.all_to_all(f"{purpose} of {data.dtype}", data, result, routes)
        return result


def connect(
    rank: int, size: int, all_gather_json: Callable[[Any], list[Any]], poll: Callable[[], None]
) -> SharedMemory | None:
    """Sets up shared memory for all these ranks, or for none. `poll` runs now and then during a wait.

    The files have no name, so nothing outlives the ranks. The others open the first rank's through /proc.
    """
    with ExitStack() as files:
        host: str | None = None
        cores: list[int] = []
        offers: list[tuple[str, str]] = []
        with suppress(OSError):
            if sys.platform == "linux" and settings.allows_shared_memory() and size <= Channel.MAX_RANKS:
                if rank == 0:
                    offers = [_offer(size, files) for _ in range(_CHANNELS)]
                host, cores = _host(), sorted(os.sched_getaffinity(0))
        all_hosts, all_cores, all_offers = zip(*all_gather_json([host, cores, offers]))
        if None in all_hosts or len(set(all_hosts)) > 1:
            return None
        ranks_on_host = max(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
        cores_per_rank = within_quota(len(set().union(*all_cores))) // ranks_on_host
        descriptors = []
        with suppress(OSError):
            for path, nonce in all_offers[0]:
                descriptors.append(_open(path, nonce, size))
        all_gather_json(None)  # the first rank keeps its files open until all have tried them
    # Only now, as closing any descriptor of a file drops this process's lock on it.
    channels = []
    with suppress(RuntimeError):
        for descriptor in descriptors:
            spins, timeout = cores_per_rank > 0, settings.timeout_seconds()
            channels.append(Channel(descriptor, rank=rank, size=size, spins=spins, timeout_seconds=timeout, poll=poll))
    if not all(all_gather_json(len(channels) == _CHANNELS)):
        return None
    return SharedMemory(rank, size, cores_per_rank, *channels)


def _host() -> str:
    """Identifies this host. Containers with a network or a /dev/shm of their own count as other hosts."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read()} {os.stat('/proc/self/ns/net').st_ino} {os.stat('/dev/shm').st_dev}"


def _offer(size: int, files: ExitStack) -> tuple[str, str]:
    """Makes a channel's file. Returns a path to it, and the nonce at its end that proves it is the right one."""
    descriptor = Channel.create_file("anyshard")
    if descriptor < 0:
        raise OSError("cannot make a file in memory")
    nonce, end = secrets.token_hex(16), Channel.file_bytes(size)
    files.callback(os.close, descriptor)
    os.fchmod(descriptor, 0o600)
    os.posix_fallocate(descriptor, 0, end)  # or a lack of memory would come later, as a crash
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
