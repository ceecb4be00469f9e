"""The ranks that serve one model. One rank is a group too."""

import json
import os
import socket
import sys
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

from anyshard import _native
from anyshard.system import environment
from anyshard.transport import sockets
from anyshard.transport.consensus import Consensus
from anyshard.transport.hosts import Location, loopback_location
from anyshard.transport.links import Receiver, Sender, SocketWire, Wire

# Most messages fit the first broadcast, which starts with the message's length.
_FIRST_BYTES = 2048
_LENGTH_BYTES = 8


class RankGroup(Consensus):
    """All its ranks call each method together."""

    @cached_property
    def locations(self) -> list[Location]:
        return list(map(loopback_location, range(self.size)))

    @abstractmethod
    def subgroup(self, ranks: Sequence[int]) -> "RankGroup | None":
        """None for a rank that is not among them."""

    @abstractmethod
    def run_native(self, run: Callable[[Any], list[int]]) -> None:
        """Gives the native decoder the peers to gather through. `run` returns how many floats it sent each time."""

    @abstractmethod
    def _broadcast_into(self, data: bytearray) -> None: ...

    def broadcast(self, message: bytes = b"") -> bytes:
        """Returns the first rank's message."""
        data = bytearray((len(message).to_bytes(_LENGTH_BYTES, "little") + message).ljust(_FIRST_BYTES))
        self._broadcast_into(first := data[:_FIRST_BYTES])
        end = _LENGTH_BYTES + int.from_bytes(first[:_LENGTH_BYTES], "little")
        if rest := data[_FIRST_BYTES:].ljust(end - _FIRST_BYTES):
            self._broadcast_into(rest)
        return bytes((first + rest)[_LENGTH_BYTES:end])

    def require_common_failure(self, error: Exception) -> None:
        """For a rank on which a step has raised. Returns only if it has on all, at one point: they can go on."""
        if self.size > 1:
            raise error

    def open_sockets(self, pairs: Sequence[sockets.Pair]) -> dict[sockets.Pair, socket.socket] | None:
        """Gives each rank its own ends. If one connection fails, all get None."""
        return sockets.connect(self.rank, pairs, self.locations, self.all_gather_json)

    def open_links(self, pairs: Sequence[sockets.Pair]) -> tuple[dict[int, Sender], dict[int, Receiver]]:
        """Takes pairs of a sender and a receiver. Each rank gets its own ends, by their peers."""
        ends = self.open_sockets(pairs) if pairs else {}

        def end_of(pair: sockets.Pair, peer: int) -> tuple[Wire, Location]:
            return self._wire_without_socket(peer) if ends is None else SocketWire(ends[pair]), self.locations[peer]

        senders = {target: Sender(*end_of((source, target), target)) for source, target in pairs if source == self.rank}
        return senders, {
            source: Receiver(*end_of((source, target), source)) for source, target in pairs if target == self.rank
        }

    def _wire_without_socket(self, peer: int) -> Wire:
        raise ConnectionError(f"rank {self.rank} cannot connect to rank {peer} over loopback")

    def interrupt(self, reason: str) -> None:
        """Makes this rank's collectives raise from now on, if they wait for other hosts. Any thread may call it."""


class SingleProcess(RankGroup):
    """This process, as the only rank."""

    rank, size = 0, 1

    def all_gather_json(self, value: Any) -> list[Any]:
        return [value]

    def subgroup(self, ranks: Sequence[int]) -> RankGroup:
        return self

    def run_native(self, run: Callable[[Any], list[int]]) -> None:
        run(None)

    def _broadcast_into(self, data: bytearray) -> None:
        pass


class LocalGroup(RankGroup):
    """Processes of one host. They set themselves up through rank 0, and a subgroup's ranks then share memory.

    Only one subgroup may have several ranks, and it must start with rank 0, as the first stage of a model does.
    """

    def __init__(self, rank: int, size: int, connections: Sequence[Connection], channel_file: int, spins: bool) -> None:
        """Rank 0 has a connection to each other rank, and those have one to it. The file is `new_channel_file`'s.

        It must stay open, as closing it drops the lock that shows this rank to be alive.
        A rank that waits `spins` for a while, which pays only if each has a core.
        """
        self.rank, self.size, self._connections, self._channel_file = rank, size, connections, channel_file
        self._spins = spins
        self._channel: _native.Channel

    @staticmethod
    def is_possible(size: int) -> bool:
        is_allowed = sys.platform == "linux" and environment.allows_shared_memory() and environment.allows_sockets()
        return is_allowed and size <= _native.Channel.MAX_RANKS

    def all_gather_json(self, value: Any) -> list[Any]:
        own = json.dumps(value).encode()
        if self.rank > 0:
            self._connections[0].send_bytes(own)
            return json.loads(self._connections[0].recv_bytes())
        everyones = b"[%s]" % b",".join([own, *(each.recv_bytes() for each in self._connections)])
        for connection in self._connections:
            connection.send_bytes(everyones)
        return json.loads(everyones)

    def subgroup(self, ranks: Sequence[int]) -> RankGroup | None:
        if self.rank not in ranks:
            return None
        if len(ranks) == 1:
            return SingleProcess()
        connections = self._connections if self.rank else [self._connections[rank - 1] for rank in ranks[1:]]
        group = LocalGroup(ranks.index(self.rank), len(ranks), connections, self._channel_file, self._spins)
        group._channel = _native.Channel(
            os.dup(self._channel_file),
            rank=group.rank,
            size=group.size,
            spins=self._spins,
            timeout_seconds=environment.timeout_seconds(),
        )
        group.all_gather_json(None)  # a rank that has not opened the channel yet would look dead
        return group

    def run_native(self, run: Callable[[Any], list[int]]) -> None:
        run(self._channel)

    def _broadcast_into(self, data: bytearray) -> None:
        self._channel.all_to_all("a message", data, data, broadcast_routes(self.rank, self.size, 0, len(data)))


def new_channel_file(size: int) -> int:
    """Opens a file in memory for a channel of up to this many ranks. It has no name, so nothing outlives the ranks."""
    if (descriptor := _native.Channel.create_file("anyshard")) < 0:
        raise OSError("cannot make a file in memory")
    try:
        os.fchmod(descriptor, 0o600)
        os.posix_fallocate(descriptor, 0, _native.Channel.file_bytes(size))  # or a lack of memory would be a crash
    except OSError:
        os.close(descriptor)
        raise
    return descriptor


def broadcast_routes(rank: int, size: int, source: int, nbytes: int) -> "list[_native.Route]":
    return [
        _native.Route(start=0, sent=nbytes * (rank == source != peer), received=nbytes * (peer == source != rank))
        for peer in range(size)
    ]
