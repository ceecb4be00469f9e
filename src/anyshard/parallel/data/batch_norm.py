"""Batch norm with the statistics of all ranks' rows.

Ranks need not run the same layers, or any. Those that are waiting for something else join in with no rows.
"""

import copy
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anyshard import _torch
from anyshard.comm import MeshContext
from anyshard.parallel.data.collectives import Collectives
from anyshard.parallel.data.requests import Kind, Request, Service


class _Statistics(NamedTuple):
    """One layer's statistics over all ranks' rows, in one call."""

    mean: Tensor
    variance: Tensor
    values_per_channel: int
    collective: int


def merge_batch_norms(module: nn.Module, context: MeshContext, merges: bool) -> None:
    """Makes the module's batch norm layers use all ranks' rows in training, or else only this rank's."""
    layers = {name: each for name, each in module.named_modules() if isinstance(each, _torch.BatchNorm)}
    service = _MergedBatchNorm(layers, context)
    for index, layer in enumerate(layers.values()):
        if isinstance(vars(layer).get("forward"), _MergingForward):  # that of an earlier wrapper
            del layer.forward
        if merges and context.size > 1:
            layer.forward = _MergingForward(service, index)  # type: ignore[method-assign]


class _MergingForward:
    """Runs a layer's own `forward`, which may be a subclass's, and takes over its call of `batch_norm`."""

    def __init__(self, service: "_MergedBatchNorm", index: int) -> None:
        self._service, self._index = service, index

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        layer = self._service.layers[self._index]
        if not layer.training:
            return type(layer).forward(layer, *args, **kwargs)
        return self._train(layer, *args, **kwargs)

    @_torch.never_compiled
    def _train(self, layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
        forward: Any = type(layer).forward
        if forward is nn.SyncBatchNorm.forward:  # which has collectives of its own, and only for GPUs
            forward = _torch.BatchNorm.forward
        with _Replacing(partial(self._service.normalize, self._index)):
            return forward(layer, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_MergingForward":
        return _MergingForward(copy.deepcopy(self._service, memo), self._index)

    def __reduce__(self) -> Any:
        """A layer that is pickled comes back as a plain one."""
        layer = self._service.layers[self._index]
        return partial, (type(layer).forward, layer)


class _Replacing(TorchFunctionMode):
    def __init__(self, batch_norm: Any) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is functional.batch_norm else func)(*args, **kwargs or {})


class _MergedBatchNorm(Service):
    """A request's item is a layer, and its detail the rank's grad mode."""

    def __init__(self, layers: dict[str, Any], context: MeshContext) -> None:
        super().__init__(context)
        self._names, self.layers = list(layers), list(layers.values())
        self._own: Tensor | None = None  # this rank's `_power_sums`
        self._merged: _Statistics | None = None

    def normalize(
        self,
        index: int,
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        if not training:
            return functional.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
        channels = self.layers[index].num_features
        if input.ndim < 2 or input.shape[1] != channels:
            raise ValueError(f"{self._names[index]} has {channels} channels, and got {tuple(input.shape)}")
        self._own = _power_sums(input.detach())
        self.ask(self.request(Kind.STATISTICS, index, int(torch.is_grad_enabled())))
        dtype = torch.promote_types(input.dtype, torch.float32)
        weight, bias = (None if each is None else each.to(dtype) for each in (weight, bias))
        output = _Normalize.apply(input, weight, bias, self._merged, eps, self.context)
        Collectives.of(self.context).note(output)
        return output

    def serve(self, requests: list[Request | None]) -> bool:
        index, is_own = self._check([each for each in requests if each]), requests[self.context.rank] is not None
        layer, sums = self.layers[index], self._own if is_own else None
        if sums is None:
            sums = torch.zeros(3, layer.num_features, dtype=torch.float64)
        if not is_own and layer.track_running_stats:  # as the others' own `forward` has done
            layer.num_batches_tracked += 1
        self.context.all_reduce(sums := sums.to(self.context.device))
        # Every rank merges, whether it asked or not, so that the running statistics stay equal.
        self._merged = self._merge(index, sums)
        return is_own

    def _check(self, requests: list[Request]) -> int:
        """Returns the layer that the ranks have reached."""
        if len({request.detail for request in requests}) > 1:
            raise RuntimeError(
                "batch norm is in training mode under no_grad on some ranks only, and would be merged with the "
                "others' training batches: call eval() before evaluating"
            )
        layers = {request.item for request in requests}
        if len(layers) > 1:
            names = " and ".join(self._names[index] for index in sorted(layers))
            raise RuntimeError(
                f"the ranks reached {names} at once, so their batches cannot be merged: run the same batch norm layers "
                "on all ranks, even on no rows, or pass sync_batch_norm=False"
            )
        return layers.pop()

    def _merge(self, index: int, sums: Tensor) -> _Statistics:
        """Takes the sum of the ranks' `_power_sums`, and updates the layer's running statistics."""
        layer = self.layers[index]
        count = int(sums[0, 0]) if layer.num_features else 0
        if count == 1:
            raise ValueError(f"{self._names[index]} needs more than 1 value per channel, from all ranks together")
        _, mean, mean_square = sums.div_(max(count, 1)).unbind()
        variance = mean_square.addcmul_(mean, mean, value=-1).clamp_min_(0)
        if layer.track_running_stats and count:
            rate = 1 / int(layer.num_batches_tracked) if layer.momentum is None else layer.momentum
            # Through `data`, as torch's kernel does not count this as a write to what autograd has saved.
            layer.running_mean.data.lerp_(mean.to(layer.running_mean), rate)
            layer.running_var.data.lerp_((variance * (count / (count - 1))).to(layer.running_var), rate)
        return _Statistics(mean, variance, count, Collectives.of(self.context).next_number())


def _power_sums(x: Tensor) -> Tensor | None:
    """Each channel's count, sum and sum of squares. They are float64, as the variance is a difference of them."""
    if not x.numel():
        return None
    # Given running statistics of a wider dtype, the kernel returns its results in that too.
    unused = x.new_zeros(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))
    mean, variance = torch.batch_norm_update_stats(x, unused, None, 0.0)
    mean = mean.double()
    return torch.stack([torch.ones_like(mean), mean, variance.addcmul(mean, mean)]).mul_(x.numel() // x.shape[1])


class _Normalize(torch.autograd.Function):
    """Batch norm by merged statistics, through the fused kernels that torch has for fixed ones."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, merged: _Statistics, eps: float, context: Any
    ) -> Tensor:
        dtype = torch.promote_types(x.dtype, torch.float32)
        ctx.mean, ctx.variance = merged.mean.to(x.device, dtype), merged.variance.to(x.device, dtype)
        ctx.batch_context, ctx.collective = context, merged.collective
        ctx.count, ctx.eps = merged.values_per_channel, eps
        ctx.save_for_backward(x, weight)
        return _scaled_and_shifted(ctx, x, weight, bias)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        inverse_std = (ctx.variance + ctx.eps).rsqrt()
        of_weight = of_bias = torch.zeros_like(ctx.mean)
        if x.numel():
            _, of_weight, of_bias = torch.ops.aten.native_batch_norm_backward(
                grad,
                x,
                torch.ones_like(ctx.mean),
                None,
                None,
                ctx.mean,
                inverse_std,
                True,
                ctx.eps,
                [False, True, True],
            )
        of_x = None
        if ctx.needs_input_grad[0]:
            own = torch.stack([of_weight, of_bias]).double()
            sums = Collectives.of(ctx.batch_context).sum_small_gradient(ctx.collective, own)
            scale = inverse_std if weight is None else weight * inverse_std
            through_statistics = _scaled_and_shifted(ctx, x, *(sums * scale / -max(ctx.count, 1)).to(scale.dtype))
            of_x = through_statistics.addcmul_(grad, scale.view(-1, *[1] * (x.ndim - 2)))
        needed = [each if needs else None for each, needs in zip((of_weight, of_bias), ctx.needs_input_grad[1:])]
        return of_x, *needed, None, None, None


def _scaled_and_shifted(ctx: Any, x: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    """`x`, normalized by the statistics in `ctx`, times `scale`, plus `shift`."""
    if not x.numel():
        return torch.empty_like(x)
    return torch.native_batch_norm(x, scale, shift, ctx.mean, ctx.variance, False, 0.0, ctx.eps)[0]
