"""Flat buffers that hold many parameters' gradients, so that one all-reduce serves them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from anyshard.tensor import ShardedTensor, get_spec, wrap_local

# The size at which a bucket is full. On a CPU, it is small enough to be in cache still when it is sent.
_CPU_BYTES = 4 << 20
_DEVICE_BYTES = 25 << 20
_ALIGNMENT = 16  # elements; vectorized optimizers need aligned gradients


def local_part(tensor: Tensor) -> Tensor:
    """Returns the values that this rank holds, detached from autograd."""
    return tensor.detach().to_local() if isinstance(tensor, ShardedTensor) else tensor.detach()  # type: ignore[attr-defined]


def accumulator_of(parameter: Tensor) -> Node:
    """Returns the autograd node that receives a parameter's gradient, even if the parameter is frozen for now."""
    was_trained = parameter.requires_grad
    node = get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(was_trained)
    return node


@dataclass(eq=False)
class Slot:
    """The part of a bucket that holds one parameter's gradient."""

    parameter: Tensor
    bucket: "Bucket"
    view: Tensor
    is_used: bool = False  # by this rank, since the last reduction
    is_sparse: bool = False  # as autograd gave it to this rank, since the last reduction
    holds_value: bool = False  # or else the view's contents mean nothing
    has_arrived: bool = False  # in this backward pass

    def add(self, values: Tensor, scale: float) -> None:
        if self.holds_value:
            self.view.add_(values, alpha=scale)
        else:
            torch.mul(values, scale, out=self.view)
        self.holds_value = True

    def publish(self) -> None:
        """Makes the view the parameter's `.grad`."""
        grad = self.view
        if isinstance(self.parameter, ShardedTensor):
            spec = get_spec(self.parameter)
            grad = wrap_local(self.view, spec.context, spec.shape, spec.layout, spec.is_of_model)
        self.parameter.grad = grad


@dataclass(eq=False)
class Bucket:
    """A flat buffer of gradients of one dtype and device, which is all-reduced as a whole."""

    flat: Tensor
    slots: list[Slot] = field(default_factory=list)
    missing: int = 0  # the gradients that have yet to arrive in this backward pass
    wait: Callable[[], object] | None = None  # set while its all-reduce is under way


def make_buckets(parameters: Sequence[Tensor]) -> list[Bucket]:
    """Groups parameters into buckets from last to first, which is roughly the order of the backward pass."""
    filling: dict[object, list[Tensor]] = {}
    sizes: dict[object, int] = {}
    full = []
    for parameter in reversed(parameters):
        kind = parameter.dtype, parameter.device
        filling.setdefault(kind, []).append(parameter)
        sizes[kind] = sizes.get(kind, 0) + local_part(parameter).nbytes
        limit = _CPU_BYTES if parameter.is_cpu else _DEVICE_BYTES
        if sizes[kind] >= limit:
            full.append(filling.pop(kind))
            del sizes[kind]
    return [_make_bucket(members) for members in (*full, *filling.values())]


def _aligned(count: int) -> int:
    return (count + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT


def _make_bucket(parameters: list[Tensor]) -> Bucket:
    parts = [local_part(parameter) for parameter in parameters]
    sizes = [_aligned(part.numel()) for part in parts]
    bucket = Bucket(parts[0].new_zeros(sum(sizes)))
    for parameter, part, place in zip(parameters, parts, bucket.flat.split(sizes)):
        # A gradient must have its parameter's strides, as fused optimizers assume.
        like = torch.empty_like(part.contiguous() if isinstance(parameter, ShardedTensor) else part, device="meta")
        bucket.slots.append(Slot(parameter, bucket, place.as_strided(like.shape, like.stride())))
    return bucket
