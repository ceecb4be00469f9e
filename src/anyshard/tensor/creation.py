"""Ways into a sharded tensor."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from anyshard.comm import Ranks, on_behalf_of, ranks_of
from anyshard.layout import (
    Layout,
    Placement,
    Shape,
    from_local_shapes,
    resolve,
)
from anyshard.tensor.moving import move, scatter
from anyshard.tensor.spec import replicated, spec_of
from anyshard.tensor.subclass import FromLocal, ShardedTensor, owned, wrap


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
