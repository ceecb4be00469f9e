"""Products of 16-bit tensors whose results the ranks add up.

One process sums a product in float32 and rounds it once. So a rank's addend stays in float32: rounded to 16 bits,
large addends that cancel would overflow, or lose the whole result.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

_SLAB_WEIGHTS = 1 << 17  # in float32, they fit a core's own cache


def narrow_dtype(x: Tensor, weight: Tensor | None) -> torch.dtype | None:
    """The dtype of a linear layer's result, if that has 16 bits. A layer with no `weight` keeps its input's."""
    dtypes = {x.dtype}
    if weight is not None:
        dtypes.add(weight.dtype)
        if torch.is_autocast_enabled(x.device.type) and x.is_floating_point() and torch.float64 not in dtypes:
            return torch.get_autocast_dtype(x.device.type)
    return x.dtype if dtypes in ({torch.float16}, {torch.bfloat16}) else None


def linear_to_float32(x: Tensor, weight: Tensor) -> Tensor:
    """A linear layer on 16-bit tensors, whose result is not rounded."""
    return _WideResult.apply(x, weight)


def linear_from_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer in the weight's 16 bits, on an input whose gradient is not rounded."""
    return _WideGradient.apply(x, weight, bias)


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _multiply(rows: Tensor, weight: Tensor) -> Tensor:
    if rows.is_cuda:
        return torch.mm(rows, weight.T, out_dtype=torch.float32)
    # The CPU has no such kernel. A few rows are bound by memory, so the weight is widened a slab at a time.
    wide_rows, channels = rows.float(), max(1, _SLAB_WEIGHTS // max(1, weight.shape[1]), 4 * len(rows))
    return torch.cat([wide_rows @ slab.float().T for slab in weight.split(channels)], dim=1)


class _WideResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        with torch.autocast(x.device.type, enabled=False):
            return _multiply(_as_rows(x), weight).view(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad = grad.to(weight.dtype)
        return (
            grad @ weight if ctx.needs_input_grad[0] else None,
            _as_rows(grad).T @ _as_rows(x) if ctx.needs_input_grad[1] else None,
        )


class _WideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        # Detached, or autograd might take it for a view and forbid writing to it.
        return functional.linear(x.to(weight.dtype), weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            linear_to_float32(grad, weight.T) if ctx.needs_input_grad[0] else None,
            _as_rows(grad).T @ _as_rows(x).to(weight.dtype) if ctx.needs_input_grad[1] else None,
            _as_rows(grad).sum(0) if ctx.needs_input_grad[2] else None,
        )
