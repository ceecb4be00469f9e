"""Flat buffers that hold many parameters' gradients, so that one all-reduce serves them all."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.autograd.graph import Node, get_gradient_edge

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.tensor import ShardedTensor, get_local, get_spec, wrap_local

# The size at which a bucket is full. For shared memory, it is small enough to be in cache still when it is sent.
_BYTES = {"shared memory": 4 << 20, "other": 25 << 20}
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


class Slot:
    """The part of a bucket that holds one parameter's gradient."""

    view: Tensor

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        self.holds_value = False  # or else the view's contents mean nothing
        self.is_sparse = False  # as autograd gave it to this rank, since the last reduction

    def add(self, values: Tensor) -> None:
        if self.holds_value:
            self.view.add_(values)
        else:
            self.view.copy_(values)
        self.holds_value = True

    def is_published(self) -> bool:
        """Whether the parameter's `.grad` lies in the view."""
        grad = self.parameter.grad
        if grad is None or grad.is_sparse:
            return False
        return (get_local(grad) if isinstance(grad, ShardedTensor) else grad).is_set_to(self.view)

    def publish(self) -> None:
        """Makes an alias of the view the parameter's `.grad`, so that the bucket can tell if a caller keeps it."""
        if self.is_published():
            return
        grad = self.view.detach()
        if isinstance(self.parameter, ShardedTensor):
            spec = get_spec(self.parameter)
            grad = wrap_local(grad, spec.context, spec.shape, spec.layout, spec.is_of_model)
        self.parameter.grad = grad


class Bucket:
    """A flat buffer of gradients of one dtype and device, which is all-reduced as a whole."""

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self.slots = [Slot(parameter) for parameter in parameters]
        self.missing: set[Slot] = set()  # whose gradients have yet to arrive in this backward pass
        self.wait: Callable[[], object] | None = None  # set while its all-reduce is under way
        self._allocate()

    def _allocate(self) -> None:
        parts = [local_part(slot.parameter) for slot in self.slots]
        sizes = [_aligned(part.numel()) for part in parts]
        self.flat = parts[0].new_zeros(sum(sizes))
        for slot, part, start in zip(self.slots, parts, accumulate(sizes, initial=0)):
            # A gradient must have its parameter's strides, as fused optimizers assume.
            is_sharded = isinstance(slot.parameter, ShardedTensor)
            like = torch.empty_like(part.contiguous() if is_sharded else part, device="meta")
            slot.view = self.flat.as_strided(like.shape, like.stride(), start)
        self._own_users = _torch.count_storage_users(self.flat)

    def leave_kept_gradients(self) -> None:
        """Moves to new memory if a caller still holds a tensor that is no longer a parameter's `.grad`."""
        published = sum(slot.is_published() for slot in self.slots)
        if published < len(self.slots) and _torch.count_storage_users(self.flat) > self._own_users + published:
            self._allocate()


def make_buckets(parameters: Sequence[Tensor], context: MeshContext) -> list[Bucket]:
    """Groups parameters into buckets from last to first, which is roughly the order of the backward pass."""
    filling: dict[object, list[Tensor]] = {}
    sizes: dict[object, int] = {}
    full = []
    shares_memory = context.device.type == "cpu" and context.groups[0].uses_only_shared_memory
    for parameter in reversed(parameters):
        kind = parameter.dtype, parameter.device
        filling.setdefault(kind, []).append(parameter)
        sizes[kind] = sizes.get(kind, 0) + local_part(parameter).nbytes
        if sizes[kind] >= _BYTES["shared memory" if shares_memory and parameter.is_cpu else "other"]:
            full.append(filling.pop(kind))
            del sizes[kind]
    return [Bucket(members) for members in (*full, *filling.values())]


def _aligned(count: int) -> int:
    return (count + _ALIGNMENT - 1) // _ALIGNMENT * _ALIGNMENT
