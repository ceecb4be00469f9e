"""Batch norm with the statistics of all ranks' rows.

Ranks need not run the same layers, or any. Those that are waiting for something else join in with no rows.
"""

import functools
import weakref
from types import FunctionType, MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.parallel.data.gathered_rows import Collectives
from anyshard.parallel.data.requests import Kind, Request, Service


class _Statistics(NamedTuple):
    """One layer's statistics over all ranks' rows, in one call."""

    mean: Tensor
    variance: Tensor
    values_per_channel: int
    collective: int


# For each layer that is merged, its service and its place there.
_merged: weakref.WeakKeyDictionary[nn.Module, tuple["weakref.ref[MergedBatchNorm]", int]] = weakref.WeakKeyDictionary()


def unmerge_batch_norms(module: nn.Module) -> None:
    """Undoes what an earlier wrapper has done."""
    for layer in module.modules():
        if _merged.pop(layer, None):
            del layer.forward


def _merging_forward(layer: nn.Module) -> MethodType:
    """A method that passes for the class's own, so that the layer can still be pickled and scripted."""
    own, run = type(layer).forward, _forward

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return run(self, *args, **kwargs)

    # TorchScript reads the source of `own`, and looks its names up in this function's globals.
    disguised = FunctionType(forward.__code__, own.__globals__, closure=forward.__closure__)
    return MethodType(functools.update_wrapper(disguised, own), layer)


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    if not layer.training:
        return type(layer).forward(layer, *args, **kwargs)
    return _torch.between_graphs(_train)(layer, *args, **kwargs)


def _train(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    """Runs the layer's own `forward`, which may be a subclass's, and takes over its call of `batch_norm`."""
    forward: Any = type(layer).forward
    reference, index = _merged.get(layer, (None, 0))
    if reference is None or (service := reference()) is None:  # it is a copy, or its wrapper has been deleted
        return forward(layer, *args, **kwargs)
    if forward is nn.SyncBatchNorm.forward:  # which has collectives of its own, and only for GPUs
        forward = _torch.BatchNorm.forward
    with _Replacing(functools.partial(service.normalize, index)):
        return forward(layer, *args, **kwargs)


class _Replacing(TorchFunctionMode):
    def __init__(self, batch_norm: Any) -> None:
        super().__init__()
        self._batch_norm = batch_norm

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return (self._batch_norm if func is functional.batch_norm else func)(*args, **kwargs or {})


class MergedBatchNorm(Service):
    """Makes a module's batch norm layers use all ranks' rows in training. A request's item is a layer."""

    def __init__(self, module: nn.Module, context: MeshContext) -> None:
        super().__init__(context)
        layers: dict[str, Any] = {
            name: each for name, each in module.named_modules() if isinstance(each, _torch.BatchNorm)
        }
        self._names, self.layers = list(layers), list(layers.values())
        self._own: Tensor | None = None  # this rank's `_power_sums`
        self._merged: _Statistics | None = None

    def attach(self) -> None:
        for index, layer in enumerate(self.layers):
            layer.forward, _merged[layer] = _merging_forward(layer), (weakref.ref(self), index)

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
