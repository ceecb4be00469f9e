"""Process groups, GPUs and DistributedDataParallel."""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import nn


def set_timeout(group: torch.distributed.ProcessGroup, timeout: timedelta) -> None:
    c10d = torch.distributed.distributed_c10d
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(timeout, group)  # older releases lack the first


def gloo_group(store: torch.distributed.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """A process group that only its members make. Every rank of the job would have to call `new_group`."""
    distributed = torch.distributed
    group, gloo = distributed.ProcessGroup(store, rank, size), distributed.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, distributed.ProcessGroupGloo(store, rank, size, timeout))
    return group


def when_cuda_starts(action: Callable[[], object]) -> None:
    torch.cuda._lazy_call(action)


def names_that_ddp_ignores(module: nn.Module) -> list[str]:
    return getattr(module, "_ddp_params_and_buffers_to_ignore", [])


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward pass is running, or None."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()
