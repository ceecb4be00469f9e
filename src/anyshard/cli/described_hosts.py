"""Reads the flags that describe hosts to `anyshard plan`."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from anyshard._sizes import parse_size
from anyshard.cli.flags import MAX_RANKS
from anyshard.planning.hardware import Hardware, Host, Link, RankSpeed

_EXAMPLE = "count=2,memory=16GB,read=20GB/s,compute=300G"
_FACTORS = {"k": 1e3, "m": 1e6, "g": 1e9, "t": 1e12}
_SECONDS = {"us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1.0}
_NUMBER = r"(\d{1,12}(?:\.\d*)?|\.\d{1,12}) *"


class Description(NamedTuple):
    """What is None is as on this machine."""

    hosts: int
    memory: int | None
    read: float | None
    compute: float | None


def parse_host(text: str) -> Description:
    fields: dict[str, str] = {}
    for part in () if text.strip() == "here" else text.split(","):
        name, _, value = (each.strip() for each in part.partition("="))
        if name not in ("count", "memory", "read", "compute") or name in fields or not value:
            raise ValueError(f'--host takes "here", or some of the fields in {_EXAMPLE}, each once, not {text!r}')
        fields[name] = value
    count = fields.get("count", "1")
    if not (count.isdecimal() and len(count) < 9 and int(count) > 0):
        raise ValueError(f"--host takes a count of at least 1, not {count!r}")
    memory, read, compute = (fields.get(name) for name in ("memory", "read", "compute"))
    description = Description(
        hosts=int(count),
        memory=None if memory is None else _parse_bytes("memory", memory),
        read=None if read is None else _parse_bytes("read", read.removesuffix("/s")),
        compute=None if compute is None else _parse_compute(compute),
    )
    if description.read == 0 or description.compute == 0:
        raise ValueError(f"--host needs speeds above 0, not {text!r}")
    return description


def _parse_bytes(field: str, text: str) -> int:
    if text[-1:].isdigit():
        raise ValueError(f"--host's {field} needs a unit, as in {_EXAMPLE}")
    return parse_size(text, f"--host's {field}")


def _parse_compute(text: str) -> float:
    if not (found := re.fullmatch(_NUMBER + r"([kmgt])(?:/s)?", text.lower())):
        raise ValueError(f"--host's compute takes multiply-adds a second, such as 300G, not {text!r}")
    return float(found[1]) * _FACTORS[found[2]]


def parse_link(latency: str, bandwidth: str) -> Link:
    if not (time := re.fullmatch(_NUMBER + r"([uµm]?s)", latency.strip().lower())):
        raise ValueError(f"--latency takes a number and a unit, such as 0.2ms or 30us, not {latency!r}")
    rate = re.fullmatch(_NUMBER + r"([kmgt])(?:bit|bps)(?:/s)?", bandwidth.strip().lower())
    if not rate or not float(rate[1]):
        raise ValueError(f"--bandwidth takes bits a second, such as 1Gbit or 300Mbit, not {bandwidth!r}")
    return Link(float(time[1]) * _SECONDS[time[2]], float(rate[1]) * _FACTORS[rate[2]] / 8)


def count_hosts(descriptions: Sequence[Description]) -> int:
    count = sum(each.hosts for each in descriptions)
    if count > MAX_RANKS:
        raise ValueError(f"--host describes {count} hosts, and the limit is {MAX_RANKS}")
    return count


def described_hardware(descriptions: Sequence[Description], link: Link, measure_here: Callable[[], Host]) -> Hardware:
    """Each host has one rank. This machine is measured only if a description leaves something out."""
    here = measure_here() if any(None in each for each in descriptions) else None
    hosts: list[Host] = []
    for count, memory, read, compute in descriptions:
        if here:
            memory = here.memory if memory is None else memory
            read, compute = read or here.ranks[0].read, compute or here.ranks[0].compute
        assert memory is not None and read and compute
        for _ in range(count):
            hosts.append(Host(f"host {len(hosts)}", [RankSpeed(read, compute)], memory, link if hosts else Link()))
    return Hardware(hosts)
