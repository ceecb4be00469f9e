"""Gives each NUMA node of a host a rank, whose memory is then that node's, as Linux places a page where it is used."""

import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from anyshard.system.resources import divide_threads, physical_cores, within_quota

_NODES = Path("/sys/devices/system/node")


def one_for_each_node() -> tuple[int, list[list[int]] | None]:
    """The number of nodes with cores that this process may use, and if there are several, those cores of each."""
    allowed = os.sched_getaffinity(0)
    folders = sorted(_NODES.glob("node[0-9]*"), key=lambda folder: int(folder.name.removeprefix("node")))
    nodes = [own for folder in folders if (own := sorted(allowed & _cores_in((folder / "cpulist").read_text())))]
    return (len(nodes), nodes) if len(nodes) > 1 else (1, None)


def pin_to_node(local_rank: int, local_ranks: int) -> int | None:
    """For a rank that torchrun has started, before it starts any thread. Returns its threads, if pinned."""
    nodes, cores = one_for_each_node()
    if local_ranks != nodes:
        raise ValueError(f"this host has {nodes} NUMA node(s), so --ranks auto needs --nproc-per-node {nodes}")
    if cores:
        os.sched_setaffinity(0, cores[local_rank])
        threads_per_core = psutil.cpu_count() // physical_cores()
        counts = [len(own) for own in cores]
        threads = within_quota(sum(counts) // threads_per_core)  # the host's ranks share one quota
        return divide_threads(threads, counts)[local_rank]
    return None


def _cores_in(text: str) -> set[int]:
    """Linux writes them as in "0-7,16-23"."""
    cores: set[int] = set()
    for part in text.replace(",", " ").split():
        first, _, last = part.partition("-")
        cores.update(range(int(first), int(last or first) + 1))
    return cores


@contextmanager
def pinned(cores: Collection[int] | None) -> Iterator[None]:
    """Pins this thread to any `cores` for a while. The threads and processes that it starts meanwhile stay pinned."""
    if cores is None:
        yield
        return
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
