"""Where ranks run: which of them share a host, and how others can reach them."""

import os
import socket
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import psutil

from anyshard.system.resources import allowed_cores, boot_id, within_quota

_LOOPBACK = "127.0.0.1"


class Location(NamedTuple):
    """Of one rank."""

    rank: int  # in the whole job
    hostname: str
    address: str
    machine: str  # the same for ranks that run on one kernel, and so may compete for cores
    host: str  # the same for ranks that can share memory
    cores: list[int]

    @property
    def host_label(self) -> str:
        return f"{self.hostname} ({self.address})"

    def __str__(self) -> str:
        return f"rank {self.rank} on the host {self.host_label}"


def own_location(rank: int) -> Location:
    return Location(rank, socket.gethostname(), own_address(), boot_id(), _host(), allowed_cores())


def loopback_location(rank: int) -> Location:
    """That of a rank of a job that has just this host."""
    return Location(rank, socket.gethostname(), _LOOPBACK, "", "", [])


def _host() -> str:
    """Containers with a network or a /dev/shm of their own count as other hosts."""
    with suppress(OSError):
        return f"{boot_id()} {os.stat('/proc/self/ns/net').st_ino} {os.stat('/dev/shm').st_dev}"
    return socket.gethostname()


def own_address() -> str:
    """The one that gloo takes: that of the interface which it is given, or else the first of the host's name."""
    if interfaces := os.environ.get("GLOO_SOCKET_IFNAME"):
        return address_of(interfaces.split(",")[0]) or _LOOPBACK
    with suppress(OSError):
        for family, *_, place in socket.getaddrinfo(socket.gethostname(), 0, type=socket.SOCK_STREAM):
            with suppress(OSError), socket.socket(family) as probe:
                probe.bind(place)  # the name may also stand for addresses that this host does not have
                return str(place[0])
    return _LOOPBACK


def address_of(interface: str) -> str | None:
    entries = psutil.net_if_addrs().get(interface, [])
    return next((each.address for each in entries if each.family in (socket.AF_INET, socket.AF_INET6)), None)


def ranks_by_host(locations: Sequence[Location]) -> list[range]:
    """Each run of consecutive ranks that share a host. torchrun numbers a host's ranks consecutively."""
    runs = [list(ranks) for _, ranks in groupby(range(len(locations)), lambda rank: locations[rank].host)]
    return [range(run[0], run[-1] + 1) for run in runs]


def cores_per_rank(locations: Sequence[Location], rank: int) -> int:
    """For the ranks on this rank's machine. It is 0 if they outnumber their cores."""
    neighbours = [each for each in locations if each.machine == locations[rank].machine]
    ranks = max(len(neighbours), int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return within_quota(len({core for each in neighbours for core in each.cores})) // ranks
