"""The cores and the memory that a container or a service may use, which may be less than it sees."""

import math
import os
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def within_quota(cores: int) -> int:
    """Returns `cores`, or fewer if a CPU quota of this process's cgroup, or of one above it, would throttle them."""
    allowed = min(map(_quota_of, _own_cgroups("cpu")), default=math.inf)
    return max(1, int(min(cores, allowed)))


def usable_threads() -> int:
    """torch's number of threads if the program uses torch, or else the one that torch would take.

    It is cut down to fit any quota, unless OMP_NUM_THREADS is set.
    """
    given = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0]
    if torch := sys.modules.get("torch"):
        threads = torch.get_num_threads()
    else:
        threads = (given.isdecimal() and int(given)) or min(len(allowed_cores()), physical_cores())
    return threads if given else within_quota(threads)


def allowed_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if sys.platform == "linux" else range(psutil.cpu_count()))


def physical_cores() -> int:
    return psutil.cpu_count(logical=False) or psutil.cpu_count()


def boot_id() -> str:
    """The same for processes that run on one kernel, since one start of it."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return f"{os.uname().nodename} {psutil.boot_time():.0f}"


def divide_threads(threads: int, weights: Sequence[int]) -> list[int]:
    """In proportion to the weights, with any that are left over for the first ranks, and one at least for each."""
    counts = [threads * weight // sum(weights) for weight in weights]
    left_over = threads - sum(counts)
    return [max(1, count + (rank < left_over)) for rank, count in enumerate(counts)]


def free_memory() -> int:
    """The bytes that this process could take before the system, or a cgroup's limit, runs out."""
    return int(min([psutil.virtual_memory().available, *map(_room_in, _own_cgroups("memory"))]))


def _own_cgroups(controller: str) -> list[Path]:
    folders = []
    with suppress(OSError):
        for line in filter(None, _MEMBERSHIPS.read_bytes().split(b"\n")):  # a name may hold any other byte
            _, controllers, path = os.fsdecode(line).split(":", 2)
            if not controllers or controller in controllers.split(","):  # version 2 names none
                group = Path(path.lstrip("/"))
                folders += [_CGROUPS / controllers / each for each in (group, *group.parents)]
    return folders


def _quota_of(folder: Path) -> float:
    """A cgroup's quota in cores. Where there is none, version 2 has "max", and version 1 has -1."""
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        with suppress(OSError):
            quota, period = " ".join((folder / name).read_text() for name in names).split()
            return int(quota) / int(period) if quota.isdecimal() else math.inf
    return math.inf


def _room_in(folder: Path) -> float:
    """A cgroup's limit less its anonymous memory. What it has in the page cache can be given up."""
    for name, used in (("memory.max", "anon"), ("memory.limit_in_bytes", "total_rss")):
        with suppress(OSError):
            limit = (folder / name).read_text().strip()
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            return max(0, int(limit) - int(statistics.get(used, 0))) if limit.isdecimal() else math.inf
    return math.inf
