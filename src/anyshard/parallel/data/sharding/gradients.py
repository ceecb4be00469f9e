"""Adds the ranks' weighted gradients into each sharded parameter's `.grad`, on the rank that owns the elements."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard._buffers import allocate
from anyshard.tensor import ShardedTensor, get_local, get_spec, wrap_local


class _Waiting(NamedTuple):
    """Says what a `.grad` holds while it has passes whose total weight is not known yet."""

    unit: float  # the weight that counts as 1, so that 16-bit sums do not overflow
    earlier: Tensor | None  # what it held before them


class ShardedGradients:
    """Every rank sees every arrival, if only as an empty part. So all agree on which parameters have a gradient."""

    def __init__(self, parameters: Sequence[ShardedTensor]) -> None:
        self._parameters = parameters
        self.waiting: dict[Tensor, _Waiting] = {}
        self.is_in_pass = False
        self.own_weight = 0.0  # in the running pass
        self._divisor: float | None = None  # the weight of all passes and ranks, during a pass that reduces

    @torch.no_grad()
    def begin(self, own_weight: float, divisor: float | None) -> None:
        self.is_in_pass, self.own_weight, self._divisor = True, own_weight, divisor
        if divisor is None:
            return
        for parameter, (unit, earlier) in self.waiting.items():
            if parameter.grad is not None:
                _values_of(parameter).mul_(unit / divisor)
                if earlier is not None:
                    _values_of(parameter).add_(earlier)
        self.waiting.clear()

    def end(self) -> None:
        self.is_in_pass, self.own_weight, self._divisor = False, 0.0, None

    @torch.no_grad()
    def add(self, parameter: ShardedTensor, part: Tensor, weight: float) -> None:
        """Takes this rank's elements of one rank's gradient."""
        divisor = self._divisor or self._unit_of(parameter, weight)
        spec = get_spec(parameter)
        part = part.view(spec.local_shape)
        if parameter.grad is None:
            values = allocate(spec.local_shape, spec.dtype, part.device)
            torch.mul(part.to(spec.dtype), weight / divisor, out=values)
            parameter.grad = wrap_local(values, spec.context, spec.shape, spec.layout, is_of_model=True)
        else:
            _values_of(parameter).add_(part, alpha=weight / divisor)

    def _unit_of(self, parameter: Tensor, weight: float) -> float:
        if parameter.grad is None:
            self.waiting[parameter] = _Waiting(weight, None)
        elif parameter not in self.waiting:
            values = _values_of(parameter)
            self.waiting[parameter] = _Waiting(weight, values.clone() if values.any() else None)
            values.zero_()
        return self.waiting[parameter].unit

    def forget_waiting(self) -> None:
        self.waiting.clear()

    def abandon(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None
        self.forget_waiting()
        self.end()


def _values_of(parameter: Tensor) -> Tensor:
    assert isinstance(parameter.grad, ShardedTensor)
    return get_local(parameter.grad)
