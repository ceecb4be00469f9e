"""Batch norm with the statistics of all ranks' rows.

Ranks need not run the same layers, or any. Before each exchange all say what they are waiting for, and those
that want something else join in with no rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from anyshard.comm import MeshContext

_KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
# A greater request is served first: forward before backward, and later calls' gradients before earlier ones'.
_DONE, _BACKWARD, _FORWARD = range(3)


class _Request(NamedTuple):
    """Says which exchange a rank is waiting for."""

    phase: int
    detail: int  # forward: 1 if grad mode is on, or else 0; backward: the number of the forward call
    layer: int


class _Statistics(NamedTuple):
    """One layer's statistics over all ranks' rows, in one forward call."""

    mean: Tensor
    inverse_std: Tensor
    values_per_channel: int
    call: int  # the same on all ranks, so that it identifies this call in the backward pass


class NormalizedOutput(NamedTuple):
    """A layer's place in the autograd graph, from which a rank with no loss can start a backward pass."""

    edge: GradientEdge
    zero_grad: Tensor


class MergedBatchNorm:
    """Replaces the `forward` of a module's batch norm layers with one that, in training, uses all ranks' rows."""

    def __init__(self, module: nn.Module, context: MeshContext) -> None:
        self._context = context
        self._calls = 0
        self._names: list[str] = []
        self._layers: list[Any] = []
        # Gives the factor by which this rank's gradients will be scaled.
        self.weight_of_pass: Callable[[], float] = lambda: 1.0
        self.outputs: list[NormalizedOutput] = []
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
        y = _Normalize.apply(input, self, _Request(_FORWARD, int(torch.is_grad_enabled()), index))
        if y.requires_grad:
            self.outputs.append(NormalizedOutput(get_gradient_edge(y), y.new_zeros(()).expand_as(y)))
        if layer.affine and layer.bias is not None:
            y = torch.addcmul(_per_channel(layer.bias, y), y, _per_channel(layer.weight, y))
        elif layer.affine:
            y = y * _per_channel(layer.weight, y)
        # `_Normalize` saves its output for the backward pass, so the caller must not get that tensor to modify.
        return y.to(input.dtype, copy=not layer.affine)

    def serve_others(self) -> None:
        """Joins the other ranks' exchanges until every rank has called this. Call it before and after backward."""
        self.exchange(_Request(_DONE, 0, 0), None)

    def exchange(self, request: _Request, values: Tensor | None) -> _Statistics | Tensor | None:
        """Joins each exchange that any rank asks for, until this rank's own request has been served.

        `values` has three rows of one number for each channel, or is None if this rank has nothing to add. A forward
        request gives counts, means and variances, and gets the merged statistics. A backward one gets the rows' sums.
        """
        (group,) = self._context.groups
        device = self._context.device
        while True:
            gathered = group.all_gather(torch.tensor(request, device=device), [len(request)] * group.size)
            requests = [_Request(*row) for row in gathered.view(-1, len(request)).tolist()]
            served = max(requests)
            if served.phase == _DONE:
                return None
            self._check_forward_requests([each for each in requests if each.phase == _FORWARD])
            if served == request and values is not None:
                given = values
            else:
                given = torch.zeros(3, self._layers[served.layer].num_features, dtype=torch.float64, device=device)
            by_rank = group.all_gather(given, [given.numel()] * group.size).view(group.size, *given.shape)
            # Every rank merges, whether it asked or not, so that the running statistics stay equal.
            result = self._merge(served.layer, *by_rank.unbind(1)) if served.phase == _FORWARD else by_rank.sum(0)
            if served == request:
                return result

    def _check_forward_requests(self, requests: list[_Request]) -> None:
        grad_modes = {request.detail for request in requests}
        if len(grad_modes) > 1:
            raise RuntimeError(
                "batch norm is in training mode under no_grad on some ranks only, and would be merged with the "
                "others' training batches: call eval() before evaluating"
            )
        layers = {request.layer for request in requests}
        if len(layers) > 1:
            names = " and ".join(self._names[index] for index in sorted(layers))
            raise RuntimeError(f"the ranks reached {names} at once, so their batches cannot be merged")

    def _merge(self, index: int, counts: Tensor, means: Tensor, variances: Tensor) -> _Statistics:
        """Combines statistics that have a row for each rank, and updates the layer's running ones."""
        layer = self._layers[index]
        count = int(counts[:, :1].sum())  # every channel has the same count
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
        return _Statistics(mean, (variance + layer.eps).rsqrt(), count, self._calls)


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    """Shapes one value for each channel so that it broadcasts along dim 1 of `like`."""
    return values.to(like.dtype).view(-1, *[1] * (like.ndim - 2))


class _Normalize(torch.autograd.Function):
    """Normalizes each channel by the mean and variance of all ranks' rows. Both directions communicate."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, owner: MergedBatchNorm, request: _Request) -> Tensor:
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        ctx.dims = [0, *range(2, x.ndim)]
        local = None
        if x.numel():
            variance, mean = torch.var_mean(x, ctx.dims, correction=0)
            counts = torch.full_like(mean, x.numel() // len(mean), dtype=torch.float64)
            local = torch.stack([counts, mean, variance])
        merged = owner.exchange(request, local)
        assert isinstance(merged, _Statistics)
        ctx.owner = owner
        ctx.request = _Request(_BACKWARD, merged.call, request.layer)
        ctx.inverse_std = merged.inverse_std
        ctx.count = merged.values_per_channel
        y = (x - _per_channel(merged.mean, x)) * _per_channel(merged.inverse_std, x)
        ctx.save_for_backward(y)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (y,) = ctx.saved_tensors
        # The sums enter with this rank's weight. It is divided out again, because the reducer applies it later.
        weight = ctx.owner.weight_of_pass()
        grad_sum = grad.sum(ctx.dims).double() * weight
        product_sum = (grad * y).sum(ctx.dims).double() * weight
        padding = torch.zeros_like(grad_sum)  # every exchange has three rows
        totals = ctx.owner.exchange(ctx.request, torch.stack([grad_sum, product_sum, padding]))
        grad_mean, product_mean, _ = totals / (max(ctx.count, 1) * weight)
        centered = grad - _per_channel(grad_mean, y) - y * _per_channel(product_mean, y)
        return centered * _per_channel(ctx.inverse_std, y), None, None
