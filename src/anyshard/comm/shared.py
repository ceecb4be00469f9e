"""The transport for CPU tensors on one host: shared memory."""

import importlib
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from itertools import accumulate
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from anyshard.comm import settings
from anyshard.comm.transport import Transport

if TYPE_CHECKING:
    from anyshard._native import Channel

# The dtypes that the native code sums, with their numbers there and their labels.
_SUMMED = {
    dtype: (number, f"all_reduce sum of {dtype}")
    for number, dtype in enumerate((torch.float32, torch.float64, torch.bfloat16, torch.int32, torch.int64))
}
_YIELD_SECONDS = 0.02


class SharedMemory(Transport):
    def __init__(
        self, rank: int, size: int, cores: int, channel: "Channel", background: "Channel | None" = None
    ) -> None:
        self.rank, self.size, self._channel = rank, size, channel
        self._background: Transport | None = SharedMemory(rank, size, cores, background) if background else None
        self._thread = ThreadPoolExecutor(1, "anyshard")
        self._cores = cores  # for each rank
        self._last: Future[None] | None = None

    def sum_directly(self, tensor: Tensor) -> bool:
        """All-reduces a contiguous tensor of any shape, if the native code knows its dtype."""
        if known := _SUMMED.get(tensor.dtype):
            self._channel.all_reduce(known[1], known[0], tensor.data_ptr(), tensor.numel())
        return known is not None

    def all_reduce(self, data: Tensor, op: str) -> None:
        if op != "sum" or not self.sum_directly(data):
            super().all_reduce(data, op)

    def start_sum(self, data: Tensor) -> Callable[[], object]:
        assert self._background is not None
        is_idle = self._last is None or self._last.done()
        self._last = self._thread.submit(self._background.all_reduce, data, "sum")
        # With no core to spare, the thread and its caller would only slow each other. The wait has a limit,
        # because a peer may need this rank for something else before it gets here.
        if is_idle and self._cores <= torch.get_num_threads():
            wait([self._last], _YIELD_SECONDS)
        return self._last.result

    def broadcast(self, data: Tensor, source: int) -> None:
        everyone, nbytes = range(self.size), data.nbytes
        sent = [nbytes * (self.rank == source != rank) for rank in everyone]
        received = [nbytes * (rank == source != self.rank) for rank in everyone]
        label = f"broadcast from rank {source} of {data.dtype}"
        self._channel.exchange(label, data.data_ptr(), [0] * self.size, sent, data.data_ptr(), received)

    def all_gather(self, data: Tensor, counts: Sequence[int], purpose: str = "all_gather") -> Tensor:
        return self._exchange(purpose, data, [0] * self.size, [len(data)] * self.size, counts)

    def all_to_all(
        self, data: Tensor, sent: Sequence[int], received: Sequence[int], purpose: str = "all_to_all"
    ) -> Tensor:
        if sum(sent) != len(data):
            raise ValueError(f"{purpose} cannot send {sent} of {len(data)} elements")
        return self._exchange(purpose, data, [0, *accumulate(sent)][:-1], sent, received)

    def _exchange(self, purpose: str, data: Tensor, *counts: Sequence[int]) -> Tensor:
        result, width = data.new_empty(sum(counts[-1])), data.element_size()
        starts, sent, received = ([count * width for count in each] for each in counts)
        self._channel.exchange(f"{purpose} of {data.dtype}", data.data_ptr(), starts, sent, result.data_ptr(), received)
        return result


def connect(rank: int, size: int, exchange: Callable[[Any], list[Any]]) -> SharedMemory | None:
    """Shared memory for all these ranks, or for none. `exchange` gathers a value from each.

    The files have no name, so nothing outlives the ranks. The others open the first rank's through /proc.
    """
    with ExitStack() as files:
        offers, host, allowed = [], None, []
        with suppress(OSError):
            if sys.platform == "linux" and settings.allows_shared_memory() and size <= _channel_type().MOST_RANKS:
                offers = [_offer(size, files) for _ in range(2)] if rank == 0 else []
                host, allowed = _host(), sorted(os.sched_getaffinity(0))
        hosts, everyones_cores, all_offers = zip(*exchange([host, allowed, offers]))
        if None in hosts or len(set(hosts)) > 1:
            return None
        neighbours = max(size, int(os.environ.get("LOCAL_WORLD_SIZE", size)))
        cores = len({core for each in everyones_cores for core in each}) // neighbours
        opened: list[int] = []
        with suppress(OSError):
            opened.extend(_open(path, nonce, size) for path, nonce in all_offers[0])
        exchange(None)
    # Only now, as closing any descriptor of a file drops this process's lock on it.
    channels = []
    with suppress(RuntimeError):
        for descriptor in opened:
            channels.append(_channel_type()(descriptor, rank, size, cores > 0, settings.timeout_seconds()))
    return SharedMemory(rank, size, cores, *channels) if all(exchange(len(channels) == 2)) else None


def _channel_type() -> "type[Channel]":
    return importlib.import_module("anyshard._native").Channel  # which only Linux has


def _host() -> str:
    """Containers with a network or a /dev/shm of their own count as other hosts."""
    with open("/proc/sys/kernel/random/boot_id") as file:
        return f"{file.read()} {os.stat('/proc/self/ns/net').st_ino} {os.stat('/dev/shm').st_dev}"


def _offer(size: int, files: ExitStack) -> tuple[str, str]:
    descriptor, nonce, end = os.memfd_create("anyshard"), secrets.token_hex(16), _channel_type().file_bytes(size)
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
    if os.pread(descriptor, len(nonce), _channel_type().file_bytes(size)) != nonce.encode():
        os.close(descriptor)
        raise FileNotFoundError(path)
    return descriptor
