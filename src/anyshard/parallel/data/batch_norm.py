"""Batch norm with the statistics of all ranks' rows.

Ranks need not run the same layers, or any. Before each exchange all say what they are waiting for, and those
that want something else join in with no rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from anyshard.comm import MeshContext

_KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# A greater request is served first: forward before backward, and later calls' gradients before earlier ones'.
_DONE, _BACKWARD, _FORWARD = range(3)


class MergedBatchNorm:
    def __init__(self, module: nn.Module, context: MeshContext) -> None:
        self._context, self._calls = context, 0
        self._names, self._layers = [], list[Any]()
        # Gives the factor by which this rank's gradients will be scaled.
        self.weight_of_pass: Callable[[], float] = lambda: 1.0
        self.outputs: list[tuple[GradientEdge, Tensor]] = []
        for name, layer in module.named_modules():
            if isinstance(layer, _KINDS):
                if not any(type(layer).forward is kind.forward for kind in _KINDS):
                    raise ValueError(f"{name} is a batch norm with a forward of its own, which cannot be merged")
                layer.forward = partial(self._forward, len(self._layers))  # type: ignore[method-assign]
                self._names.append(name)
                self._layers.append(layer)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"outputs": [], "weight_of_pass": partial(float, 1)}

    def _forward(self, index: int, input: Tensor) -> Tensor:
        layer = self._layers[index]
        if not layer.training:
            return type(layer).forward(layer, input)
        if input.ndim < 2 or input.shape[1] != layer.num_features:
            raise ValueError(f"{self._names[index]} has {layer.num_features} channels, and got {tuple(input.shape)}")
        y = _Normalize.apply(input, self, (_FORWARD, int(torch.is_grad_enabled()), index))
        if y.requires_grad:
            self.outputs.append((get_gradient_edge(y), y.new_zeros(()).expand_as(y)))
        if layer.affine:
            y = (
                torch.addcmul(_per_channel(layer.bias, y), y, _per_channel(layer.weight, y))
                if layer.bias is not None
                else y * _per_channel(layer.weight, y)
            )
        return y.to(input.dtype, copy=not layer.affine)

    def serve_others(self) -> None:
        """Returns once every rank has called this: before a backward pass, and after it."""
        self.request((_DONE, 0, 0), None)

    def request(self, mine: tuple[int, int, int], values: Tensor | None) -> Any:
        """`mine` is the phase, the grad mode (forward) or the call's number (backward), and the layer."""
        (group,), device = self._context.groups, self._context.device
        while True:
            requests = group.all_gather(torch.tensor(mine, device=device), [3] * group.size).view(-1, 3).tolist()
            phase, _, index = served = tuple(max(requests))
            if phase == _DONE:
                return None
            if len({each[1] for each in requests if each[0] == _FORWARD}) > 1:
                raise RuntimeError(
                    "batch norm is in training mode under no_grad on some ranks only, and would be merged with the "
                    "others' training batches: call eval() before evaluating"
                )
            if len(layers := {each[2] for each in requests if each[0] == _FORWARD}) > 1:
                names = " and ".join(self._names[each] for each in sorted(layers))
                raise RuntimeError(f"the ranks reached {names} at once, so their batches cannot be merged")
            nothing = torch.zeros(3, self._layers[index].num_features, dtype=torch.float64, device=device)
            given = values if served == mine and values is not None else nothing
            everyones = group.all_gather(given, [given.numel()] * group.size).view(group.size, *given.shape)
            result = self._merge(index, *everyones.unbind(1)) if phase == _FORWARD else everyones.sum(0)
            if served == mine:
                return result

    def _merge(self, index: int, counts: Tensor, means: Tensor, variances: Tensor) -> tuple[Tensor, Tensor, int, int]:
        layer, count = self._layers[index], int(counts[:, :1].sum())
        if count == 1:
            raise ValueError(f"{self._names[index]} needs more than 1 value per channel, from all ranks together")
        mean = (counts * means).sum(0) / max(count, 1)
        variance = (counts * (variances + (means - mean).square())).sum(0) / max(count, 1)
        if layer.track_running_stats:
            layer.num_batches_tracked += 1
            rate = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            if count:
                layer.running_mean.lerp_(mean.to(layer.running_mean.dtype), rate)
                layer.running_var.lerp_((variance * count / (count - 1)).to(layer.running_var.dtype), rate)
        self._calls += 1
        return mean, (variance + layer.eps).rsqrt(), count, self._calls


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.to(like.dtype).view(-1, *[1] * (like.ndim - 2))


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, owner: MergedBatchNorm, request: tuple[int, int, int]) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        ctx.dims, mine = [0, *range(2, x.ndim)], None
        if x.numel():
            variance, mean = torch.var_mean(x, ctx.dims, correction=0)
            mine = torch.stack([torch.full_like(mean, x.numel() // len(mean), dtype=torch.float64), mean, variance])
        mean, ctx.inverse, ctx.count, call = owner.request(request, mine)
        ctx.owner, ctx.request = owner, (_BACKWARD, call, request[2])
        ctx.save_for_backward(y := (x - _per_channel(mean, x)) * _per_channel(ctx.inverse, x))
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (y,), weight = ctx.saved_tensors, ctx.owner.weight_of_pass()
        sums = [each.sum(ctx.dims).double() * weight for each in (grad, grad * y)]
        totals = ctx.owner.request(ctx.request, torch.stack([*sums, torch.zeros_like(sums[0])]))
        shift, slope, _ = totals / (max(ctx.count, 1) * weight)
        return (grad - _per_channel(shift, y) - y * _per_channel(slope, y)) * _per_channel(ctx.inverse, y), None, None
