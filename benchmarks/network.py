"""Two hosts of one core each, as network namespaces. It needs root, and iproute2.

A veth pair joins them. So does a distant link, whose packets a process holds back, as not every kernel has netem.
"""

import ctypes
import fcntl
import multiprocessing
import os
import secrets
import select
import struct
import subprocess
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

DELAY_SECONDS = 0.002  # each way
_TUNSETIFF, _TUN_WITHOUT_HEADER = 0x400454CA, 0x1001


class Link(NamedTuple):
    interface: str
    subnet: str


NEAR, DISTANT = Link("near", "10.0.0"), Link("distant", "10.0.1")


def _ip(command: str) -> None:
    subprocess.run(["ip", *command.split()], check=True)


@contextmanager
def _inside(host: str) -> Iterator[None]:
    """Moves this thread to a host's network."""
    setns = ctypes.CDLL(None, use_errno=True).setns
    with open("/proc/thread-self/ns/net") as before, open(f"/run/netns/{host}") as namespace:
        if setns(namespace.fileno(), 0):
            raise OSError(ctypes.get_errno(), f"cannot enter {host}")
        try:
            yield
        finally:
            setns(before.fileno(), 0)


def _open_tunnel(host: str) -> int:
    with _inside(host):
        tunnel = os.open("/dev/net/tun", os.O_RDWR)
        fcntl.ioctl(tunnel, _TUNSETIFF, struct.pack("16sH22x", DISTANT.interface.encode(), _TUN_WITHOUT_HEADER))
    return tunnel


def _hold_back(first: int, second: int) -> None:
    os.nice(-20)  # a wire does not wait for a core
    held: deque[tuple[float, int, bytes]] = deque()
    while True:
        timeout = max(0, held[0][0] - time.monotonic()) if held else None
        for tunnel in select.select([first, second], [], [], timeout)[0]:
            held.append((time.monotonic() + DELAY_SECONDS, first + second - tunnel, os.read(tunnel, 1 << 16)))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


@contextmanager
def two_hosts() -> Iterator[list[str]]:
    """Gives their names. Meanwhile this thread is on the first one's network."""
    hosts = [f"anyshard-{secrets.token_hex(4)}" for _ in range(2)]
    with ExitStack() as stack:
        for host in hosts:
            _ip(f"netns add {host}")
            stack.callback(_ip, f"netns delete {host}")
        _ip(f"-n {hosts[0]} link add near type veth peer name near netns {hosts[1]}")
        wire = multiprocessing.get_context("fork").Process(target=_hold_back, args=list(map(_open_tunnel, hosts)))
        for number, host in enumerate(hosts, 1):
            _ip(f"-n {host} link set lo up")
            _ip(f"-n {host} link set distant mtu 65000")  # so that the process has few packets to handle
            for interface, subnet in (NEAR, DISTANT):
                _ip(f"-n {host} address add {subnet}.{number}/24 dev {interface}")
                _ip(f"-n {host} link set {interface} up")
        wire.start()
        stack.callback(wire.kill)
        with _inside(hosts[0]):
            yield hosts


def on_host(hosts: list[str], index: int, command: list[str]) -> list[str]:
    """The command that runs `command` on a host, and on its core."""
    core = sorted(os.sched_getaffinity(0))[index]
    return ["ip", "netns", "exec", hosts[index], "taskset", "--cpu-list", str(core), *command]
