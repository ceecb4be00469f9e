"""Checks the plain tensors that the ranks give, before they become one sharded tensor."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from anyshard.distributed import MeshContext, on_behalf_of, require_alike_along
from anyshard.layout import Placement, Replicate, Shard, from_local_shapes, resolve
from anyshard.tensor.compiling import refusal
from anyshard.tensor.tensor_spec import Spec, fixed, spec_of

DESCRIBED = ("the kind of tensor", "the shape", "the dtype", "requires_grad", "the placements")


def describe(tensor: object, placements: object) -> list[object]:
    """One value that JSON can carry for each entry of DESCRIBED, for the ranks to compare."""
    if not isinstance(tensor, Tensor):
        return [type(tensor).__name__, None, None, None, None]
    kind = type(tensor.data).__name__, str(tensor.layout), "meta" if tensor.is_meta else "with data"
    text = repr(list(placements) if isinstance(placements, tuple) else placements)
    return [", ".join(kind), tuple(tensor.shape), str(tensor.dtype), tensor.requires_grad, text]


def check_plain(tensor: object) -> None:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout is not torch.strided:  # type: ignore[attr-defined]
        raise TypeError(f"expected a plain dense tensor, not a {type(tensor).__name__}")


def on_mesh_device(local: Tensor, context: MeshContext) -> Tensor:
    """Moves a tensor to the device that this rank uses for the mesh. A meta tensor stays one."""
    return local if local.is_meta else local.to(context.device)


def spec_of_shards(local: Tensor, context: MeshContext, placements: Sequence[Placement]) -> Spec:
    """The spec of the tensor that the ranks' local ones form. All ranks raise if those do not fit together."""
    with on_behalf_of("from_local"):
        by_rank = context.all_gather_json(describe(local, placements))
    described = dict(zip(DESCRIBED, zip(*by_rank)))
    shapes = described.pop("the shape")
    for what, values in described.items():
        context.check_same(what, list(values))
    check_plain(local)
    shape, layout = from_local_shapes(placements, [tuple(shape) for shape in shapes], context.shape)
    of_replicas = [
        group for group, each in zip(context.groups, layout) if isinstance(each, Replicate) and group.size > 1
    ]
    if of_replicas and not local.is_meta:
        with on_behalf_of("from_local"):
            require_alike_along(of_replicas, context.device, local, "the replicas that from_local gets must be equal")
    return spec_of(context, shape, local.dtype, layout)


def spec_of_stated_shards(local: Tensor, context: MeshContext, placements: Sequence[Placement]) -> Spec:
    """The same within a graph. The ranks compile on their own, so they cannot exchange their sizes."""
    shape = list(fixed(local.shape))
    for placement in placements:
        if isinstance(placement, Shard):
            if placement.sizes is None:
                raise refusal("from_local with a Shard that has no sizes", "state them, or join the shards outside")
            shape[placement.dim] = sum(placement.sizes)
    spec = spec_of(context, tuple(shape), local.dtype, resolve(placements, tuple(shape), context.shape))
    if spec.local_shape != local.shape:
        raise ValueError(f"{placements} give this rank the shape {spec.local_shape}, not {tuple(local.shape)}")
    return spec
