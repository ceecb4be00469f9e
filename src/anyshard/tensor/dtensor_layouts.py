"""Translates layouts to torch's DTensor, which is imported only when it is needed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from anyshard.layout import Layout, Partial, Placement, Runs, Shape, Shard, resolve

if TYPE_CHECKING:
    from torch.distributed.tensor import Placement as DTensorPlacement


def dtensor_layout(placements: Sequence[Placement], shape: Shape, mesh_shape: Shape) -> Layout:
    """The layout of a DTensor, which shards as `torch.chunk` does: full pieces, a short one, then empty ones."""

    def chunks(size: int, ranks: int) -> Runs:
        full_size = (size + ranks - 1) // ranks
        return Runs.of((rank, full_size) for rank in range(ranks)).slice(0, size)

    without_sizes = [Shard(p.dim) if isinstance(p, Shard) else p for p in placements]
    return resolve(without_sizes, shape, mesh_shape, chunks)


def dtensor_placement(placement: Placement) -> "DTensorPlacement":
    """DTensor's placement of the same kind. A shard's sizes are dropped."""
    from torch.distributed import tensor as dt

    if isinstance(placement, Partial):
        return dt.Partial("product" if placement.reduce_op == "prod" else placement.reduce_op)
    return dt.Shard(placement.dim) if isinstance(placement, Shard) else dt.Replicate()
