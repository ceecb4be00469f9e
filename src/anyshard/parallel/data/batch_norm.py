"""Batch norm with the statistics of all ranks' rows.

Ranks need not run the same layers, or any. Those that are waiting for something else join in with no rows.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from anyshard.comm import MeshContext
from anyshard.parallel.data.requests import Kind, Request, Service

_KINDS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def has_batch_norm(module: nn.Module) -> bool:
    return any(isinstance(each, _KINDS) for each in module.modules())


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


class MergedBatchNorm(Service):
    """Replaces the `forward` of a module's batch norm layers with one that, in training, uses all ranks' rows."""

    def __init__(self, module: nn.Module, context: MeshContext) -> None:
        super().__init__(context)
        self._calls = 0
        self._own_values: Tensor | None = None
        self._answer: _Statistics | Tensor | None = None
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
        return super().__getstate__() | {"outputs": [], "weight_of_pass": partial(float, 1)}

    def _forward(self, index: int, input: Tensor) -> Tensor:
        layer = self._layers[index]
        if not layer.training:
            return type(layer).forward(layer, input)
        if input.ndim < 2 or input.shape[1] != layer.num_features:
            raise ValueError(f"{self._names[index]} has {layer.num_features} channels, and got {tuple(input.shape)}")
        y = _Normalize.apply(input, self, self.request(Kind.STATISTICS, index, int(torch.is_grad_enabled())))
        if y.requires_grad:
            self.outputs.append(NormalizedOutput(get_gradient_edge(y), y.new_zeros(()).expand_as(y)))
        if layer.affine and layer.bias is not None:
            y = torch.addcmul(_per_channel(layer.bias, y), y, _per_channel(layer.weight, y))
        elif layer.affine:
            y = y * _per_channel(layer.weight, y)
        # `_Normalize` saves its output for the backward pass, so the caller must not get that tensor to modify.
        return y.to(input.dtype, copy=not layer.affine)

    def exchange(self, request: Request, values: Tensor | None) -> _Statistics | Tensor | None:
        """Asks for statistics, with the grad mode as its detail, or for sums, with the number of the forward call.

        `values` has three rows of one number for each channel, or is None if this rank has nothing to add. A forward
        request gives counts, means and variances, and gets the merged statistics. A backward one gets the rows' sums.
        """
        self._own_values = values
        self.ask(request)
        return self._answer

    def serve(self, requests: list[Request | None]) -> bool:
        (group,) = self.context.groups
        made = [each for each in requests if each is not None]
        served = max(made, key=lambda request: request.detail)  # later calls' gradients come first
        is_forward, is_own = served.kind == Kind.STATISTICS, served == requests[group.rank]
        if is_forward:
            self._check_forward_requests(made)
        given = self._own_values if is_own else None
        if given is None:
            channels = self._layers[served.item].num_features
            given = torch.zeros(3, channels, dtype=torch.float64, device=self.context.device)
        by_rank = group.all_gather(given, [given.numel()] * group.size).view(group.size, *given.shape)
        # Every rank merges, whether it asked or not, so that the running statistics stay equal.
        self._answer = self._merge(served.item, *by_rank.unbind(1)) if is_forward else by_rank.sum(0)
        return is_own

    def _check_forward_requests(self, requests: list[Request]) -> None:
        grad_modes = {request.detail for request in requests}
        if len(grad_modes) > 1:
            raise RuntimeError(
                "batch norm is in training mode under no_grad on some ranks only, and would be merged with the "
                "others' training batches: call eval() before evaluating"
            )
        layers = {request.item for request in requests}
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
    def forward(ctx: Any, x: Tensor, owner: MergedBatchNorm, request: Request) -> Tensor:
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
        ctx.request = owner.request(Kind.GRADIENT_SUMS, request.item, merged.call)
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
