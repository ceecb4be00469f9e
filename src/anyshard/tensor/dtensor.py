"""To and from torch's DTensor, which is imported only when it is needed."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from anyshard.comm import on_behalf_of, ranks_of
from anyshard.layout import REPLICATE, Layout, Partial, Placement, Runs, Shape, Shard, resolve
from anyshard.tensor.spec import spec_of
from anyshard.tensor.subclass import FromLocal, ShardedTensor, relaid

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def _as_dtensor_cuts(placements: Sequence[Placement], shape: Shape, mesh_shape: Shape) -> Layout:
    """DTensor cuts as `torch.chunk` does: full pieces first, then a short one, then empty ones."""

    def chunks(size: int, ranks: int) -> Runs:
        return Runs.of((rank, -(-size // ranks)) for rank in range(ranks)).slice(0, size)

    return resolve([Shard(p.dim) if isinstance(p, Shard) else p for p in placements], shape, mesh_shape, chunks)


def to_dtensor(tensor: ShardedTensor) -> "DTensor":
    from torch.distributed import tensor as dt

    spec = tensor._spec
    # DTensor's backward pass does not expect the gradient of an addend to be whole.
    ours = [REPLICATE if isinstance(p, Partial) and tensor.requires_grad else p for p in tensor.placements]

    def translated(placement: Placement) -> Any:
        if isinstance(placement, Partial):
            return dt.Partial("product" if placement.reduce_op == "prod" else placement.reduce_op)
        return dt.Shard(placement.dim) if isinstance(placement, Shard) else dt.Replicate()

    theirs = [translated(placement) for placement in ours]
    with on_behalf_of("to_dtensor"):
        local = relaid(tensor, _as_dtensor_cuts(ours, spec.shape, spec.ranks.shape)).to_local().contiguous()
    strides = spec.laid_out(spec.layout).strides
    return dt.DTensor.from_local(local, tensor.device_mesh, theirs, shape=tensor.shape, stride=strides)


def from_dtensor(dtensor: "DTensor") -> ShardedTensor:
    """The same values as a ShardedTensor. Plain shards and pending sums stay where they are."""
    from torch.distributed import tensor as dt

    if not isinstance(dtensor, dt.DTensor):
        raise TypeError(f"expected a DTensor, not a {type(dtensor).__name__}")

    def is_kept(p: Any) -> bool:
        return type(p) is dt.Shard or (type(p) is dt.Partial and p.is_partial("sum") and not dtensor.requires_grad)

    kept: list[Any] = [p if is_kept(p) else dt.Replicate() for p in dtensor.placements]
    ours: list[Placement] = [Shard(p.dim) if p.is_shard() else Partial() if p.is_partial() else REPLICATE for p in kept]
    ranks, shape = ranks_of(dtensor.device_mesh), tuple(dtensor.shape)
    spec = spec_of(ranks, shape, dtensor.dtype, _as_dtensor_cuts(ours, shape, ranks.shape))
    local = dtensor.redistribute(placements=kept).to_local()
    if hasattr(local, "wait"):  # its collective may still be running, and `wait` would drop its graph
        local = local + 0 if local.requires_grad else local.wait()
    with ranks.together():
        if tuple(local.shape) != spec.local_shape:
            raise ValueError(
                f"the DTensor's local shape {tuple(local.shape)} is not the {spec.local_shape} that it stands for: "
                "give uneven shards to ShardedTensor.from_local"
            )
    return FromLocal.apply(local, spec)
