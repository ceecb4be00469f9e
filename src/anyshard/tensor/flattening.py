"""torch's protocol for a subclass that the compiler can take apart into plain tensors, and put together again."""

from typing import Any, NamedTuple, NoReturn

from torch import Tensor

from anyshard import _torch
from anyshard.layout import Shape, without_partial
from anyshard.tensor.compiling import refusal
from anyshard.tensor.memory import Memory
from anyshard.tensor.spec import Spec, fixed, in_order, spec_of
from anyshard.tensor.subclass import ShardedTensor, redistributed, unwrap, wrap


class _Description(NamedTuple):
    """All but the local tensor. A graph is compiled anew for each."""

    spec: Spec
    is_mirror: bool


class _MirrorInGraph(Memory):
    """The memory of a graph's input that is a mirror. The graph does not have its base."""

    __slots__ = ()

    def written(self) -> None:
        raise refusal("a write to an argument that is a view which had to move data", "pass its base, or a clone")


def _hand_over(x: ShardedTensor) -> Tensor:
    """The local tensor, for a graph. That may write to it unseen, so mirrors must take it to have changed."""
    if not _torch.is_traced(x._local):
        x._memory.refresh()
        x._memory.writes += 1
    return x._local


def _take_back(x: ShardedTensor, local: Tensor) -> None:
    x._local = local


def _flatten(x: ShardedTensor) -> tuple[list[str], _Description]:
    if _torch.is_traced(x._local):
        x._memory.refresh()
    return ["_in_graph"], _Description(x._spec, type(x._memory) is not Memory)


def _unflatten(parts: dict[str, Tensor], description: _Description, shape: Shape, strides: Shape) -> ShardedTensor:
    local, spec = parts["_in_graph"], description.spec
    shape, strides = fixed(shape), fixed(strides)
    if (shape, strides, local.dtype) != (spec.shape, spec.strides, spec.dtype):
        spec = spec_of(spec.context, shape, local.dtype, spec.layout, strides, spec.offset, spec.is_of_model)
    if not _torch.is_traced(local):
        return wrap(local, spec)
    fixed((*local.shape, *local.stride()))
    return wrap(local, spec, _MirrorInGraph() if description.is_mirror else None)


def _expected_gradient(x: ShardedTensor) -> ShardedTensor:
    """A backward graph is compiled before its gradients are known. They are taken to be laid out like the outputs."""
    return redistributed(x, without_partial(x._spec.layout))


def _as_expected(gradient: ShardedTensor, expected: Any, kind: type | None = None) -> Tensor | None:
    if kind is not None:
        return gradient.full_tensor() if kind is Tensor else None
    spec = expected.spec
    return wrap(in_order(unwrap(gradient, spec).redistributed(spec), spec.order), spec)


def _bypass_graph_cache(x: ShardedTensor) -> NoReturn:
    """torch takes an error for a reason to trace anew. It still reuses the kernels that it has compiled."""
    raise NotImplementedError("a graph from the cache on disk would lack its opaque steps, which tracing records")


_PROTOCOL = {
    "_in_graph": property(_hand_over, _take_back),
    "__tensor_flatten__": _flatten,
    "__tensor_unflatten__": _torch.HiddenFromModuleTo(_unflatten),
    "__coerce_tangent_metadata__": _expected_gradient,
    "__coerce_same_metadata_as_tangent__": _as_expected,
    "_stable_hash_for_caching": _bypass_graph_cache,
}
for _name, _member in _PROTOCOL.items():
    setattr(ShardedTensor, _name, _member)
