"""Notices within seconds that a host has died or been cut off, however busy or idle the ranks are.

The first rank has a connection to each of the others that carries nothing but the reason why a rank ends. The hosts'
kernels probe those connections and answer the probes, so a rank that only computes for long is never taken for lost.
"""

import selectors
import socket
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from anyshard.transport.consensus import describe
from anyshard.transport.hosts import ranks_by_host

SILENT_SECONDS = 10
_PROBE_SECONDS = 2
# A rank's other connections may break just before this one does.
_VERDICT_SECONDS = 1.0
_MOST_BYTES = 1024
_CLEAN_EXIT = b"\0"


class Watch:
    """Every rank makes one. On a single host it watches nothing, as the launcher ends all ranks if one ends."""

    def __init__(self, group: Any, dispensable: Collection[int] = ()) -> None:
        """Takes a `RankGroup`, or a mesh axis. The first rank does not mind the loss of the `dispensable` ones."""
        self._rank, self._locations = group.rank, group.locations
        self._ends: dict[int, socket.socket] = {}
        self._callbacks: list[Callable[[str], object]] = []
        self.loss: str | None = None
        self._has_ended = threading.Event()
        if len(ranks_by_host(self._locations)) > 1:
            ends = group.open_sockets([(rank, 0) for rank in range(1, group.size)]) or {}
            self._ends = {caller if group.rank == 0 else 0: end for (caller, _), end in ends.items()}
        for end in self._ends.values():
            _keep_probing(end)
        if peers := [peer for peer in self._ends if peer not in dispensable]:
            threading.Thread(target=self._watch, args=(peers,), name="anyshard watch", daemon=True).start()
        else:
            self._has_ended.set()

    def on_loss(self, callback: Callable[[str], object]) -> None:
        """It gets a description, on a thread of the watch. It may be called twice."""
        self._callbacks.append(callback)
        if self.loss is not None:
            callback(self.loss)

    @contextmanager
    def keeping(self) -> Iterator[None]:
        """Wraps all of a rank's work. An error that follows from a loss names it, and the peers learn of any other."""
        try:
            yield
        except Exception as error:
            self._has_ended.wait(_VERDICT_SECONDS)
            if self.loss is not None:
                raise RuntimeError(self.loss) from error
            self.send_exit_reason(error)
            raise
        self.send_exit_reason(None)

    def send_exit_reason(self, error: BaseException | None) -> None:
        """Tells the peers why this rank ends. With no error, they do not count it as lost."""
        if error is None:
            self._send(_CLEAN_EXIT)
        elif self._ends:
            self._send(f"{self._locations[self._rank]} failed: {describe(error)}".encode())

    def _send(self, reason: bytes) -> None:
        for end in self._ends.values():
            with suppress(OSError):
                end.send(reason[:_MOST_BYTES], socket.MSG_DONTWAIT)

    def _watch(self, peers: list[int]) -> None:
        with selectors.DefaultSelector() as selector:
            for peer in peers:
                selector.register(self._ends[peer], selectors.EVENT_READ, peer)
            while self.loss is None and selector.get_map():
                key, _ = selector.select()[0]
                selector.unregister(key.fileobj)
                self.loss = self._exit_reason_of(key.data)
        self._has_ended.set()
        if self.loss is not None:
            self._send(self.loss.encode())
            for callback in self._callbacks:
                callback(self.loss)

    def _exit_reason_of(self, peer: int) -> str | None:
        """Why a peer whose connection has stirred is lost, or None if it has left in good order."""
        try:
            reason = self._ends[peer].recv(_MOST_BYTES)
        except ConnectionResetError:
            reason = b""
        except OSError:
            return f"{self._locations[peer]} has not answered for {SILENT_SECONDS} seconds: it is down or cut off"
        if reason.startswith(_CLEAN_EXIT):
            return None
        return reason.decode(errors="replace") or f"{self._locations[peer]} has ended, or was killed"


def _keep_probing(end: socket.socket) -> None:
    end.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _PROBE_SECONDS)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, 1)
    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, SILENT_SECONDS - _PROBE_SECONDS)
