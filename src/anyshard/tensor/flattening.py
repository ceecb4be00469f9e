"""torch's protocol for a subclass that the compiler can take apart into plain tensors, and put together again."""

from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor

from anyshard import _torch
from anyshard.layout import Shape, without_partial
from anyshard.tensor.aliasing import ArgumentMemory, CopiedView, memory_of_result, note_gradient
from anyshard.tensor.memory import Memory, Mirror, Unwrapped
from anyshard.tensor.strictness import is_strict, replicates_implicitly
from anyshard.tensor.subclass import ShardedTensor, unwrap, wrap
from anyshard.tensor.tensor_spec import Spec, fixed, in_order, spec_of


@dataclass(frozen=True)
class _Description:
    """All but the local tensor. A graph is compiled anew unless its inputs' descriptions are equal."""

    spec: Spec
    is_mirror: bool
    has_hidden_views: bool
    settings: tuple[bool, bool]  # which change what is traced
    origin: Memory = field(compare=False)  # which tensors that view each other have in common
    is_written: bool = field(compare=False)  # whether it views an argument that the graph has written to

    def __deepcopy__(self, memo: object) -> "_Description":
        return self


def _local_for_graph(x: ShardedTensor) -> Tensor:
    """The local tensor, for a graph. That may write to it unseen, so mirrors must take it to have changed."""
    if not _torch.is_traced(x._local):
        if isinstance(x._memory, (Mirror, CopiedView)):
            with _torch.without_dispatch_modes():
                x._memory.refresh()
        x._memory.writes += 1
        x._memory.idle_writes += 1
    return x._local


def _set_local(x: ShardedTensor, local: Tensor) -> None:
    x._local = local


def _flatten(x: ShardedTensor) -> tuple[list[str], _Description]:
    origin, is_mirror = x._memory.origin, isinstance(x._memory, (Mirror, CopiedView))
    has_hidden_views, is_written = origin.has_hidden_views, False
    if isinstance(origin, ArgumentMemory):
        is_mirror |= origin.is_mirror
        is_written = origin.is_written
        origin = origin.real_origin
    if _torch.tracing_pass():
        x._memory.refresh()  # an output may be a mirror
    origin.is_result |= not is_mirror
    settings = is_strict(), replicates_implicitly()
    return ["_in_graph"], _Description(x._spec, is_mirror, has_hidden_views, settings, origin, is_written)


def _unflatten(parts: dict[str, Tensor], description: _Description, shape: Shape, strides: Shape) -> ShardedTensor:
    local, spec = parts["_in_graph"], description.spec
    shape, strides = fixed(shape), fixed(strides)
    if (shape, strides, local.dtype) != (spec.shape, spec.strides, spec.dtype):
        spec = spec_of(spec.context, shape, local.dtype, spec.layout, strides, spec.offset, spec.is_of_model)
    if not _torch.is_traced(local):
        is_copy = description.is_mirror or description.is_written
        return wrap(local, spec, memory_of_result(description.origin, is_copy, id(description)))
    fixed((*local.shape, *local.stride()))  # so that the graph is tied to these too
    memory = ArgumentMemory(description.origin, description.is_mirror, description.is_written)
    memory.has_hidden_views = description.has_hidden_views
    return wrap(local, spec, memory)


def _expected_gradient(x: ShardedTensor) -> ShardedTensor:
    """A backward graph is compiled before its gradients are known. They are taken to be laid out like the outputs."""
    spec = x._spec
    expected = _laid_out_as(unwrap(x, spec), spec.laid_out(without_partial(spec.layout), spec.order))
    note_gradient(expected)
    return expected


def coerce_tangent(gradient: Tensor, expected: Any, kind: type | None = None) -> Tensor | None:
    """Converts a gradient to what the backward graph expects. That of an unused output is a plain tensor of zeros."""
    if isinstance(expected, _Description):
        return _laid_out_as(unwrap(gradient, expected.spec), expected.spec)
    return gradient.full_tensor() if isinstance(gradient, ShardedTensor) and kind is Tensor else None


def _laid_out_as(x: Unwrapped, spec: Spec) -> ShardedTensor:
    return wrap(in_order(x.redistributed(spec), spec.order), spec)


def _bypass_graph_cache(x: ShardedTensor) -> NoReturn:
    """torch takes an error for a reason to trace anew. It still reuses the kernels that it has compiled."""
    raise NotImplementedError("a graph from the cache on disk would lack its opaque steps, which tracing records")


_PROTOCOL = {
    "_in_graph": property(_local_for_graph, _set_local),
    "__tensor_flatten__": _flatten,
    "__tensor_unflatten__": staticmethod(_unflatten),
    "__coerce_tangent_metadata__": _expected_gradient,
    "_stable_hash_for_caching": _bypass_graph_cache,
}
for _name, _member in _PROTOCOL.items():
    setattr(ShardedTensor, _name, _member)
