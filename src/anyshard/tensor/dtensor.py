"""Makes a sharded tensor from torch's DTensor, which is imported only when it is needed."""

from typing import TYPE_CHECKING

from anyshard.distributed import context_of
from anyshard.layout import REPLICATE, Partial, Placement, Shard
from anyshard.tensor.dtensor_layouts import dtensor_layout
from anyshard.tensor.subclass import FromLocal, ShardedTensor
from anyshard.tensor.tensor_spec import spec_of

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def from_dtensor(dtensor: "DTensor") -> ShardedTensor:
    """The same values as a ShardedTensor. Plain shards and partial sums stay where they are."""
    from torch.distributed import tensor as dt

    if not isinstance(dtensor, dt.DTensor):
        raise TypeError(f"expected a DTensor, not a {type(dtensor).__name__}")

    theirs: list[dt.Placement] = []
    ours: list[Placement] = []
    for placement in dtensor.placements:
        if type(placement) is dt.Shard:
            theirs.append(placement)
            ours.append(Shard(placement.dim))
        elif type(placement) is dt.Partial and placement.is_partial("sum") and not dtensor.requires_grad:
            theirs.append(placement)
            ours.append(Partial())
        else:
            theirs.append(dt.Replicate())
            ours.append(REPLICATE)
    context = context_of(dtensor.device_mesh)
    shape = tuple(dtensor.shape)
    spec = spec_of(context, shape, dtensor.dtype, dtensor_layout(ours, shape, context.shape))
    local = dtensor.redistribute(placements=theirs).to_local()
    if hasattr(local, "wait"):  # its collective may still be running, and `wait` would drop its graph
        local = local + 0 if local.requires_grad else local.wait()
    with context.shared_errors():
        if tuple(local.shape) != spec.local_shape:
            raise ValueError(
                f"the DTensor's local shape {tuple(local.shape)} is not the {spec.local_shape} that it stands for: "
                "give uneven shards to ShardedTensor.from_local"
            )
    return FromLocal.apply(local, spec)
