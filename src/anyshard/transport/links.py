"""Messages from one rank to another, which no third rank takes part in."""

import socket
import struct
import threading
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Protocol

from anyshard.transport.hosts import Location

_LENGTH = struct.Struct("<Q")


class Wire(Protocol):
    """Carries bytes. Each read has the length of one write."""

    def write(self, data: bytearray | memoryview) -> None: ...

    def read(self, data: bytearray | memoryview) -> None: ...

    def cut(self) -> None:
        """Ends any wait in the other two, if it can."""


class SocketWire:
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


class Sender:
    def __init__(self, wire: Wire, peer: Location) -> None:
        self._wire, self._peer = wire, peer

    def send(self, message: bytes) -> None:
        """An empty message is the link's last."""
        try:
            self._wire.write(bytearray(_LENGTH.pack(len(message))))
            if message:
                self._wire.write(bytearray(message))
        except (OSError, RuntimeError) as error:
            raise RuntimeError(f"lost the connection to {self._peer}: {error}") from None

    def interrupt(self) -> None:
        """Makes `send` raise, now and later. Any thread may call it."""
        self._wire.cut()


class Receiver:
    """A thread takes messages as they come, so that a sender need not wait while this rank computes."""

    def __init__(self, wire: Wire, peer: Location) -> None:
        self._wire, self._peer = wire, peer
        self._arrived: SimpleQueue[bytes | Exception] = SimpleQueue()
        threading.Thread(target=self._listen, name="anyshard link", daemon=True).start()

    def receive(self, timeout: float | None) -> bytes:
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
            while message := self._read():
                self._arrived.put(message)
            self._arrived.put(message)
        except Exception as error:
            self._arrived.put(error)

    def _read(self) -> bytes:
        self._wire.read(length := bytearray(_LENGTH.size))
        if message := bytearray(*_LENGTH.unpack(length)):
            self._wire.read(message)
        return bytes(message)
