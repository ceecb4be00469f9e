"""Ways into a sharded tensor, and to and from DTensor."""

from collections.abc import Sequence
from itertools import product
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard.comm import Ranks, on_behalf_of, ranks_of
from anyshard.layout import (
    REPLICATE,
    Layout,
    Partial,
    Placement,
    Runs,
    Shape,
    Shard,
    from_local_shapes,
    resolve,
)
from anyshard.tensor.moving import move, scatter
from anyshard.tensor.spec import replicated, spec_of
from anyshard.tensor.subclass import FromLocal, ShardedTensor, owned, relaid, wrap

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def distribute(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], src: int | None = 0) -> ShardedTensor:
    """Splits the tensor of rank `src`, counted through the mesh. The others give one of its shape and dtype.

    With `src=None` each rank cuts its own copy, and nothing is sent or compared. The result is a new leaf.
    """
    ranks = ranks_of(mesh)
    with on_behalf_of("distribute"):
        if src is not None:
            given = ranks.exchange([*_describe(tensor, placements), src])
            for what, values in zip((*_DESCRIBED, "src"), zip(*given)):
                ranks.check_same(what, list(values))
            if not 0 <= src < ranks.size:
                raise ValueError(f"src is {src}, but the mesh has ranks 0 to {ranks.size - 1}")
        _check_plain(tensor)
        shape = tuple(tensor.shape)
        layout = resolve(placements, shape, ranks.shape)
        whole = tensor.detach().resolve_conj().resolve_neg()
        if src is None or tensor.is_meta:
            local = move(whole, ranks, shape, replicated(ranks), layout)
        else:
            local = scatter(whole.to(ranks.device), ranks, layout, list(product(*map(range, ranks.shape)))[src])
    result = wrap(_on_device(owned(local, whole), ranks), spec_of(ranks, shape, tensor.dtype, layout))
    return sharded_like(result, tensor)


def assemble(local: Tensor, ranks: Ranks, shape: Shape, layout: Layout) -> ShardedTensor:
    """Wraps a contiguous local tensor whose layout all ranks already know."""
    spec = spec_of(ranks, shape, local.dtype, layout)
    assert local.shape == spec.local_shape and local.is_contiguous()
    return wrap(local, spec)


def sharded_like(result: ShardedTensor, original: Tensor) -> Any:
    """`result` as a leaf that trains if `original` does, and as a Parameter if that is one."""
    if isinstance(original, nn.Parameter):
        return nn.Parameter(result, original.requires_grad)
    return result.requires_grad_(original.requires_grad)


_DESCRIBED = ("the kind of tensor", "the shape", "the dtype", "requires_grad", "the placements")


def _describe(tensor: Any, placements: object) -> list[Any]:
    if not isinstance(tensor, Tensor):
        return [type(tensor).__name__, None, None, None, None]
    kind = type(tensor.data).__name__, str(tensor.layout), "meta" if tensor.is_meta else "with data"
    text = repr(list(placements) if isinstance(placements, tuple) else placements)
    return [", ".join(kind), tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad, text]


def _check_plain(tensor: object) -> None:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:  # type: ignore[attr-defined]
        raise TypeError(f"expected a plain dense tensor, not a {type(tensor).__name__}")


def _on_device(local: Tensor, ranks: Ranks) -> Tensor:
    return local if local.is_meta else local.to(ranks.device)


def from_local(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> ShardedTensor:
    ranks = ranks_of(mesh)
    with on_behalf_of("from_local"):
        described = dict(zip(_DESCRIBED, zip(*ranks.exchange(_describe(local, placements)))))
    shapes = described.pop("the shape")
    for what, values in described.items():
        ranks.check_same(what, list(values))
    _check_plain(local)
    shape, layout = from_local_shapes(placements, [tuple(shape) for shape in shapes], ranks.shape)
    return FromLocal.apply(_on_device(local, ranks), spec_of(ranks, shape, local.dtype, layout))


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
    theirs = [
        dt.Shard(p.dim)
        if isinstance(p, Shard)
        else dt.Partial(_TO_DTENSOR[p.reduce_op])
        if isinstance(p, Partial)
        else dt.Replicate()
        for p in ours
    ]
    with on_behalf_of("to_dtensor"):
        local = relaid(tensor, _as_dtensor_cuts(ours, spec.shape, spec.ranks.shape)).to_local().contiguous()
    strides = spec.laid_out(spec.layout).strides
    return dt.DTensor.from_local(local, tensor.device_mesh, theirs, shape=tensor.shape, stride=strides)


_TO_DTENSOR = {"sum": "sum", "prod": "product", "max": "max", "min": "min"}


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
    local = local + 0 if type(local) is not Tensor and local.requires_grad else getattr(local, "wait", lambda: local)()
    with ranks.together():
        if tuple(local.shape) != spec.local_shape:
            raise ValueError(
                f"the DTensor's local shape {tuple(local.shape)} is not the {spec.local_shape} that it stands for: "
                "give uneven shards to ShardedTensor.from_local"
            )
    return FromLocal.apply(local, spec)
