"""Opens TCP connections between ranks, and admits nobody else."""

import secrets
import selectors
import socket
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

from anyshard.system import environment
from anyshard.transport.hosts import Location

Pair = tuple[int, int]  # the rank that calls, and the rank that answers

CONNECT_SECONDS = 5.0
_GREETING_BYTES = 16
_FALLING_BACK = "some ranks could not connect to each other directly, so all use gloo, which is slower"


def connect(
    rank: int, pairs: Sequence[Pair], locations: Sequence[Location], all_gather_json: Callable[[Any], list[Any]]
) -> dict[Pair, socket.socket] | None:
    """Every rank calls this with the same pairs, and gets its own ends. If one connection fails, all get None.

    A caller proves itself by a random greeting that only the ranks have seen. No port stays open afterwards.
    """
    with ExitStack() as listening, ExitStack() as unless_all_succeed:
        greetings = {pair: secrets.token_bytes(_GREETING_BYTES) for pair in pairs if pair[1] == rank}
        offer = None
        with suppress(OSError):
            if environment.allows_sockets():
                listener = listening.enter_context(listen(locations[rank].address))
                offer = listener.getsockname()[1], {caller: each.hex() for (caller, _), each in greetings.items()}
        offers = all_gather_json(offer)
        if None in offers:
            return None

        ends: dict[Pair, socket.socket] = {}
        with suppress(OSError):
            for peer in [answerer for caller, answerer in pairs if caller == rank]:
                port, expected = offers[peer]
                end = socket.create_connection((locations[peer].address, port), CONNECT_SECONDS)
                unless_all_succeed.enter_context(end).sendall(bytes.fromhex(expected[str(rank)]))
                ends[rank, peer] = end
        if not all(all_gather_json(len(ends) == sum(caller == rank for caller, _ in pairs))):
            warnings.warn(_FALLING_BACK, stacklevel=1)
            return None

        admitted = _admit(listener, greetings)
        ends |= {pair: unless_all_succeed.enter_context(end) for pair, end in admitted.items()}
        if not all(all_gather_json(len(admitted) == len(greetings))):
            warnings.warn(_FALLING_BACK, stacklevel=1)
            return None
        for end in ends.values():
            end.settimeout(None)
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        unless_all_succeed.pop_all()
        return ends


def listen(address: str) -> socket.socket:
    family, *_, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
    return socket.create_server(place, family=family, backlog=socket.SOMAXCONN)


def _admit(listener: socket.socket, greetings: dict[Pair, bytes]) -> dict[Pair, socket.socket]:
    """Accepts callers until each greeting has been heard, or the time is up. A silent stranger holds nobody up."""
    admitted: dict[Pair, socket.socket] = {}
    heard: dict[socket.socket, bytes] = {}
    deadline = time.monotonic() + CONNECT_SECONDS
    listener.setblocking(False)
    with selectors.DefaultSelector() as selector:
        selector.register(listener, selectors.EVENT_READ)
        while len(admitted) < len(greetings) and time.monotonic() < deadline:
            for key, _ in selector.select(deadline - time.monotonic()):
                if key.data is None:
                    with suppress(OSError):
                        caller, _ = listener.accept()
                        heard[caller] = b""
                        selector.register(caller, selectors.EVENT_READ, caller)
                    continue
                caller, more = key.data, b""
                with suppress(OSError):
                    more = caller.recv(_GREETING_BYTES - len(heard[caller]))
                heard[caller] += more
                if not more or len(heard[caller]) == _GREETING_BYTES:
                    selector.unregister(caller)
                for pair, greeting in greetings.items():
                    if secrets.compare_digest(heard[caller], greeting):
                        admitted.setdefault(pair, caller)
    for stranger in heard.keys() - admitted.values():
        stranger.close()
    return admitted
