"""Messages from one rank to another, which no third rank takes part in."""

import json
import socket
import struct
import threading
from collections.abc import Sequence
from contextlib import suppress
from datetime import timedelta
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from anyshard._buffers import memory_of
from anyshard.distributed.group import Group
from anyshard.distributed.hosts import Location
from anyshard.distributed.sockets import Pair

_LENGTH = struct.Struct("<Q")
_FOREVER = timedelta(days=3650)  # `Receiver.receive` has the limit


class Message(NamedTuple):
    """A link ends with a message whose value is None."""

    value: Any  # it travels as JSON, so that no rank runs another's code
    tensor: Tensor | None = None


def form_of(tensor: Tensor) -> tuple[str, Sequence[int]]:
    """What another rank must know to receive it, in terms of JSON."""
    return str(tensor.dtype).removeprefix("torch."), tensor.shape


def empty_of(form: tuple[str, Sequence[int]]) -> Tensor:
    dtype, shape = form
    return torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")


class _Wire(Protocol):
    """Carries bytes. Each read has the length of one write."""

    def write(self, data: bytearray | memoryview) -> None: ...

    def read(self, data: bytearray | memoryview) -> None: ...

    def cut(self) -> None:
        """Ends any wait in the other two, if it can."""


class _SocketWire:
    def __init__(self, end: socket.socket) -> None:
        self._socket = end

    def write(self, data: bytearray | memoryview) -> None:
        self._socket.sendall(data)

    def read(self, data: bytearray | memoryview) -> None:
        rest = memoryview(data)
        while rest:
            count = self._socket.recv_into(rest, 0, socket.MSG_WAITALL)
            if count == 0:
                raise ConnectionError("it was closed")
            rest = rest[count:]

    def cut(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)


class _GlooWire:
    def __init__(self, group: dist.ProcessGroup, peer: int) -> None:
        self._group, self._peer = group, peer

    def write(self, data: bytearray | memoryview) -> None:
        self._group.send([torch.frombuffer(data, dtype=torch.uint8)], self._peer, 0).wait()

    def read(self, data: bytearray | memoryview) -> None:
        self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], self._peer, 0).wait(_FOREVER)

    def cut(self) -> None:
        pass


class Sender:
    def __init__(self, wire: _Wire, peer: Location) -> None:
        self._wire, self._peer = wire, peer

    def send(self, message: Message) -> None:
        tensor = message.tensor
        form = None if tensor is None else form_of(tensor)
        header = bytearray(json.dumps([message.value, form], separators=(",", ":")).encode())
        try:
            self._wire.write(bytearray(_LENGTH.pack(len(header))))
            self._wire.write(header)
            if tensor is not None and tensor.numel():
                self._wire.write(memory_of(tensor.contiguous()))
        except (OSError, RuntimeError) as error:
            raise RuntimeError(f"lost the connection to {self._peer}: {error}") from None

    def interrupt(self) -> None:
        """Makes `send` raise, now and later. Any thread may call it."""
        self._wire.cut()


class Receiver:
    """A thread takes messages as they come, so that a sender need not wait while this rank computes."""

    def __init__(self, wire: _Wire, peer: Location) -> None:
        self._wire, self._peer = wire, peer
        self._arrived: SimpleQueue[Message | Exception] = SimpleQueue()
        threading.Thread(target=self._listen, name="anyshard link", daemon=True).start()

    def receive(self, timeout: float | None) -> Message:
        try:
            message = self._arrived.get(timeout=timeout)
        except Empty:
            raise RuntimeError(f"{self._peer} sent nothing for {timeout:g} seconds") from None
        if isinstance(message, Exception):
            self._arrived.put(message)
            raise RuntimeError(f"lost the connection to {self._peer}: {message}")
        return message

    def interrupt(self) -> None:
        """Makes `receive` raise once it has no message left. Any thread may call it."""
        self._wire.cut()

    def _listen(self) -> None:
        try:
            while (message := self._read()).value is not None:
                self._arrived.put(message)
            self._arrived.put(message)
        except Exception as error:
            self._arrived.put(error)

    def _read(self) -> Message:
        self._wire.read(length := bytearray(_LENGTH.size))
        self._wire.read(header := bytearray(*_LENGTH.unpack(length)))
        value, form = json.loads(header)
        if form is None:
            return Message(value)
        tensor = empty_of(form)
        if tensor.numel():
            self._wire.read(memory_of(tensor))
        return Message(value, tensor)


def open_links(group: Group, pairs: Sequence[Pair]) -> tuple[dict[int, Sender], dict[int, Receiver]]:
    """Every rank calls this with the same pairs of a sender and a receiver. Each gets its own ends, by their peers."""
    ends = group.open_sockets(pairs) if pairs else {}

    def wire(pair: Pair, peer: int) -> _Wire:
        return _GlooWire(group.process_group, peer) if ends is None else _SocketWire(ends[pair])

    senders, receivers = {}, {}
    for source, target in pairs:
        if source == group.rank:
            senders[target] = Sender(wire((source, target), target), group.locations[target])
        if target == group.rank:
            receivers[source] = Receiver(wire((source, target), source), group.locations[source])
    return senders, receivers
