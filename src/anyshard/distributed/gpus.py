"""Gives each rank a GPU of its own."""

import functools
import os

import torch
import torch.distributed as dist

from anyshard import _torch
from anyshard.distributed.context import MeshContext


def own_gpu() -> int:
    """The index of this rank's GPU. A launcher may show each rank only some of the host's."""
    local_rank = os.environ.get("LOCAL_RANK") or (dist.get_rank() if dist.is_initialized() else 0)
    return int(local_rank) % torch.cuda.device_count()


@functools.cache
def default_to_own_gpu() -> None:
    """Makes it the current one once CUDA starts, unless it has already. A job on CPUs then takes no GPU memory."""
    if not torch.cuda.is_initialized():
        _torch.when_cuda_starts(_take_own_gpu)


def _take_own_gpu() -> None:
    if index := own_gpu():  # 0 is current already, and setting it would take memory there
        torch.cuda.set_device(index)


def require_one_each(context: MeshContext) -> None:
    """Raises on every rank if two have the same current GPU, which NCCL refuses. `context` is on the CPU."""
    uuid = torch.cuda.get_device_properties(torch.cuda.current_device()).uuid
    # NCCL lets ranks share a GPU if it takes them to be on different hosts.
    gpus = context.all_gather_json([str(uuid), os.environ.get("NCCL_HOSTID"), torch.cuda.device_count()])
    first_ranks: dict[tuple[str, str | None], int] = {}
    for rank, (uuid, host, visible) in enumerate(gpus):
        if (first := first_ranks.setdefault((uuid, host), rank)) != rank:
            raise RuntimeError(
                f"ranks {first} and {rank} are on the same GPU, of the {visible} that rank {rank} sees. Start at most "
                "one rank for each GPU, and call anyshard.init or torch.cuda.set_device before anything uses CUDA"
            )
