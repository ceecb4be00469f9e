"""Makes sure that the hosts of a job can reach each other. If not, gloo waits, or fails without saying why."""

import ipaddress
import json
import os
import socket
import warnings
from contextlib import suppress
from functools import partial
from typing import Any

import psutil
import torch.distributed as dist

from anyshard.transport.hosts import address_of, own_address
from anyshard.transport.sockets import CONNECT_SECONDS, listen


def choose_interface(store: dist.Store, rank: int, size: int, master_address: str) -> None:
    """Unless it is told an interface, gloo takes the address of the host's name. On Debian that is a loopback one.

    This then tells it the interface that leads to the master. On the master itself, that one may be loopback too,
    so it takes the one that leads to another host.
    """
    _use_interface_towards(master_address)
    addresses = _all_gather(store, rank, size, "addresses", own_address())
    if other_address := next((each for each in addresses if not _is_loopback(each)), None):
        _use_interface_towards(other_address)


def _use_interface_towards(address: str) -> None:
    if os.environ.get("GLOO_SOCKET_IFNAME") or not _is_loopback(own_address()):
        return
    with suppress(OSError):
        source = _source_of_route_to(address)
        for interface, entries in psutil.net_if_addrs().items():
            if not _is_loopback(source) and any(entry.address == source for entry in entries):
                os.environ["GLOO_SOCKET_IFNAME"] = interface


def _source_of_route_to(address: str) -> str:
    family, *_, place = socket.getaddrinfo(address, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(place)  # which looks up the route, and sends nothing
        return probe.getsockname()[0]


def _all_gather(store: dist.Store, rank: int, size: int, topic: str, value: Any) -> list[Any]:
    store.set(f"{topic}/{rank}", json.dumps(value))
    return list(map(json.loads, store.multi_get([f"{topic}/{each}" for each in range(size)])))


def require_reachable(store: dist.Store, rank: int, size: int) -> None:
    """Every rank calls its two neighbours. All raise if two cannot connect either way, and warn if one way is shut."""
    all_gather = partial(_all_gather, store, rank, size)
    if problem := next(filter(None, all_gather("interfaces", _problem_with_interface(rank))), None):
        raise ValueError(problem)
    with listen(own_address()) as listener:
        places = all_gather("places", [socket.gethostname(), *listener.getsockname()[:2]])
        neighbours = sorted({(rank - 1) % size, (rank + 1) % size})
        own_faults = [(rank, peer, fault) for peer in neighbours if (fault := _call(*places[peer][1:]))]
        faults = {(caller, peer): fault for each in all_gather("faults", own_faults) for caller, peer, fault in each}
    if not faults:
        return
    mutual = [(caller, peer) for caller, peer in faults if (peer, caller) in faults]
    caller, peer = (mutual or list(faults))[0]
    (caller_name, caller_address, _), (name, address, port) = places[caller], places[peer]
    message = (
        f"rank {caller} on the host {caller_name} ({caller_address}) cannot reach rank {peer} on the host {name} "
        f"({address}) at port {port}: {faults[caller, peer]}. If an address is the wrong one, set GLOO_SOCKET_IFNAME "
        "on that host. If not, let the hosts' firewalls pass TCP from each other on all ports"
    )
    if mutual:
        raise ConnectionError(message)
    warnings.warn(message, stacklevel=1)


def _problem_with_interface(rank: int) -> str | None:
    named = os.environ.get("GLOO_SOCKET_IFNAME", "")
    usable = [name for name in psutil.net_if_addrs() if address_of(name)]
    if not named or set(named.split(",")) <= set(usable):
        return None
    return (
        f"rank {rank} on the host {socket.gethostname()} has GLOO_SOCKET_IFNAME={named}, "
        f"but the interfaces with an address there are {', '.join(usable)}"
    )


def _call(address: str, port: int) -> str | None:
    """Returns why it failed, if it did."""
    try:
        socket.create_connection((address, port), CONNECT_SECONDS).close()
    except OSError as error:
        return error.strerror or str(error)
    return None


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
