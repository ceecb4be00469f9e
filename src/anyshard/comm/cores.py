"""How many cores a container or a service may keep busy, which may be fewer than it sees."""

import math
import os
from contextlib import suppress
from pathlib import Path

import torch

_MEMBERSHIPS = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def within_quota(cores: int) -> int:
    """Returns `cores`, or fewer if a CPU quota of this process's cgroup, or of one above it, would throttle them."""
    allowed = min(map(_quota_of, _own_cgroups()), default=math.inf)
    return max(1, int(min(cores, allowed)))


def usable_threads() -> int:
    """torch's number of threads, which ignores quotas, cut down to fit unless the user has set OMP_NUM_THREADS."""
    threads = torch.get_num_threads()
    return threads if os.environ.get("OMP_NUM_THREADS") else within_quota(threads)


def _own_cgroups() -> list[Path]:
    folders = []
    with suppress(OSError):
        for line in _MEMBERSHIPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):  # version 2 names none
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
