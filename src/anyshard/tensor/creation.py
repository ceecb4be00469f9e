"""Makes sharded tensors from plain ones."""

from collections.abc import Sequence
from itertools import product
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parameter import is_lazy

from anyshard import _torch
from anyshard.distributed import MeshContext, context_of, on_behalf_of
from anyshard.layout import Layout, Placement, Replicate, Shape, resolve
from anyshard.tensor.memory import owned
from anyshard.tensor.patches import refuse_optimizers_of
from anyshard.tensor.redistribution import redistribute_local, scatter
from anyshard.tensor.subclass import ShardedTensor, wrap
from anyshard.tensor.tensor_spec import replicated, spec_of
from anyshard.tensor.validation import DESCRIBED, check_plain, describe, on_mesh_device

AnyModule = TypeVar("AnyModule", bound=nn.Module)


@_torch.never_compiled
def distribute(tensor: Tensor, mesh: DeviceMesh, placements: Sequence[Placement], src: int | None = 0) -> ShardedTensor:
    """Shards the tensor of rank `src`, counted through the mesh. The others give one of its shape and dtype.

    With `src=None` each rank shards its own copy, and nothing is sent or compared. The result is a new leaf.
    """
    context = context_of(mesh)
    with on_behalf_of("distribute"):
        if src is not None:
            _check_same_arguments(context, tensor, placements, src)
        check_plain(tensor)
        shape = tuple(tensor.shape)
        layout = resolve(placements, shape, context.shape)
        whole = tensor.detach().resolve_conj().resolve_neg()
        if src is None or tensor.is_meta:
            local = redistribute_local(whole, context, shape, replicated(context), layout)
        else:
            coordinates = list(product(*map(range, context.shape)))
            local = scatter(whole.to(context.device), context, layout, coordinates[src])
    result = wrap(on_mesh_device(owned(local, whole), context), spec_of(context, shape, tensor.dtype, layout))
    return sharded_like(result, tensor)


def replicate(module: AnyModule, mesh: DeviceMesh) -> AnyModule:
    """Makes a module's parameters and buffers replicated tensors with the first rank's values, and returns it.

    Those that are sharded tensors already stay as they are, and tied ones stay tied. Make the optimizer afterwards.
    """
    context = context_of(mesh)
    places: dict[str, tuple[nn.Module, str, Tensor]] = {}
    with context.shared_errors():
        if not isinstance(module, nn.Module):
            raise TypeError(f"replicate takes a module, not a {type(module).__name__}: for a tensor, use distribute")
        for prefix, owner in module.named_modules():
            for name, tensor in _torch.own_tensors(owner):
                if tensor is not None and not isinstance(tensor, ShardedTensor):
                    path = f"{prefix}.{name}".lstrip(".")
                    _check_replaceable(path, tensor)
                    places[path] = owner, name, tensor
    context.require_same_entries("the module", {path: describe(x, None) for path, (_, _, x) in places.items()})
    replicas: dict[Tensor, Tensor] = {}
    for owner, name, tensor in places.values():
        if tensor not in replicas:
            replicas[tensor] = distribute(tensor, mesh, [Replicate()] * mesh.ndim)
            vars(replicas[tensor]).update(vars(tensor))
        setattr(owner, name, replicas[tensor])
    refuse_optimizers_of((path, x) for path, (_, _, x) in places.items() if x.requires_grad)
    return module


def _check_replaceable(path: str, tensor: Tensor) -> None:
    if is_lazy(tensor):
        raise ValueError(f"{path} has no shape yet: call its module once before replicating it")
    if _torch.has_own_gradient_hooks(tensor):
        raise ValueError(f"{path} has hooks, which its replica would lack: add them after replicating the module")
    check_plain(tensor)


def _check_same_arguments(context: MeshContext, tensor: Tensor, placements: Sequence[Placement], src: int) -> None:
    by_rank = context.all_gather_json([*describe(tensor, placements), src])
    for what, values in zip((*DESCRIBED, "src"), zip(*by_rank)):
        context.check_same(what, list(values))
    if not 0 <= src < context.size:
        raise ValueError(f"src is {src}, but the mesh has ranks 0 to {context.size - 1}")


def wrap_local(local: Tensor, context: MeshContext, shape: Shape, layout: Layout, is_of_model: bool) -> ShardedTensor:
    """Wraps a contiguous local tensor whose layout all ranks already know."""
    spec = spec_of(context, shape, local.dtype, layout, is_of_model=is_of_model)
    assert local.shape == spec.local_shape and local.is_contiguous()
    return wrap(local, spec)


def sharded_like(result: ShardedTensor, original: Tensor) -> Any:
    """Returns `result` as a leaf that requires grad if `original` does, and as a Parameter if that is one."""
    if isinstance(original, nn.Parameter):
        return nn.Parameter(result, original.requires_grad)
    return result.requires_grad_(original.requires_grad)
