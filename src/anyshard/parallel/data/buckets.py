"""Flat buffers that hold many parameters' gradients, so that one all-reduce serves them all."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from anyshard.tensor import ShardedTensor, get_spec, wrap_local

# On a CPU, small enough to be in cache still when its turn comes.
_CPU_BYTES, _DEVICE_BYTES = 4 << 20, 25 << 20
_ALIGNMENT = 16  # elements; vectorized optimizers need aligned gradients


def local_part(tensor: Tensor) -> Tensor:
    return tensor.detach().to_local() if isinstance(tensor, ShardedTensor) else tensor.detach()  # type: ignore[attr-defined]


@dataclass(eq=False)
class Gradient:
    """One parameter's place in a bucket."""

    parameter: Tensor
    bucket: "Bucket"
    view: Tensor
    is_used: bool = False  # by this rank, since the last reduction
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
        grad: Any = self.view
        if isinstance(self.parameter, ShardedTensor):
            spec = get_spec(self.parameter)
            grad = wrap_local(self.view, spec.context, spec.shape, spec.layout)
        self.parameter.grad = grad


@dataclass(eq=False)
class Bucket:
    flat: Tensor
    gradients: list[Gradient] = field(default_factory=list)
    missing: int = 0
    wait: Callable[[], object] | None = None  # set while its all-reduce is under way


def make_buckets(parameters: Sequence[Tensor]) -> list[Bucket]:
    """Last parameters first, which is roughly the order of the backward pass."""
    filling: dict[object, list[Tensor]] = {}
    sizes: dict[object, int] = {}
    full = []
    for parameter in reversed(parameters):
        kind = parameter.dtype, parameter.device
        filling.setdefault(kind, []).append(parameter)
        sizes[kind] = sizes.get(kind, 0) + local_part(parameter).nbytes
        if sizes[kind] >= (_CPU_BYTES if parameter.is_cpu else _DEVICE_BYTES):
            full.append(filling.pop(kind))
            del sizes[kind]
    return [_bucket(members) for members in (*full, *filling.values())]


def _bucket(parameters: list[Tensor]) -> Bucket:
    parts = [local_part(parameter) for parameter in parameters]
    sizes = [part.numel() + -part.numel() % _ALIGNMENT for part in parts]
    bucket = Bucket(parts[0].new_zeros(sum(sizes)))
    for parameter, part, place in zip(parameters, parts, bucket.flat.split(sizes)):
        # With its parameter's strides, as fused optimizers assume.
        like = torch.empty_like(part.contiguous() if isinstance(parameter, ShardedTensor) else part, device="meta")
        bucket.gradients.append(Gradient(parameter, bucket, place.as_strided(like.shape, like.stride())))
    return bucket
