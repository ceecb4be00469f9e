"""Products of 16-bit tensors whose results the ranks add up.

One process sums a product in float32 and rounds it once. So a rank's addend stays in float32: rounded to 16 bits,
large addends that cancel would overflow, or lose the whole result.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from anyshard import _torch
from anyshard._buffers import is_raw
from anyshard._kernels import kernel_set

_FEW_ROWS = 8  # up to which reading the weight takes most of the time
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
    if torch.compiler.is_dynamo_compiling() or _torch.are_transforms_active():
        return _in_float32(x, weight, None)
    is_tracked = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return _WideResult.apply(x, weight) if is_tracked else _multiply(x, weight)


def linear_from_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer in the weight's 16 bits, on an input whose gradient is not rounded."""
    if torch.compiler.is_dynamo_compiling() or _torch.are_transforms_active():
        return _in_float32(x, weight, bias).to(weight.dtype)
    return _WideGradient.apply(x, weight, bias)


def _in_float32(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """In ops that a compiler or a transform can follow, at the price of a float32 copy of the weight."""
    with torch.autocast(x.device.type, enabled=False):
        return functional.linear(x.float(), weight.float(), None if bias is None else bias.float())


def _as_rows(x: Tensor) -> Tensor:
    return x.reshape(x.shape[:-1].numel(), x.shape[-1])


def _multiply(x: Tensor, weight: Tensor) -> Tensor:
    rows = _as_rows(x)
    if rows.is_cuda:
        if weight.dtype is torch.bfloat16 and torch.cuda.get_device_capability(rows.device) < (8, 0):
            return _in_float32(x, weight, None)  # cuBLAS has no such kernel before Ampere
        with torch.autocast("cuda", enabled=False):
            return torch.mm(rows, weight.T, out_dtype=torch.float32).view(*x.shape[:-1], len(weight))
    # torch has no such kernel for the CPU.
    rows, out = rows.float().contiguous(), x.new_empty(*x.shape[:-1], len(weight), dtype=torch.float32)
    if _suits_native_kernel(rows, weight):
        kernel_set().multiply_wide(rows, weight.view(torch.int16), weight.dtype is torch.bfloat16, out)
        return out
    channels = max(1, _SLAB_WEIGHTS // max(1, weight.shape[1]), 4 * len(rows))
    buffer = torch.empty_like(weight[:channels], dtype=torch.float32)
    for slab, part in zip(weight.split(channels), _as_rows(out).split(channels, dim=1)):
        torch.mm(rows, buffer[: len(slab)].copy_(slab).T, out=part)
    return out


def _suits_native_kernel(rows: Tensor, weight: Tensor) -> bool:
    is_plain = type(rows) is Tensor and is_raw(weight) and not _torch.is_intercepted()
    return is_plain and 0 < len(rows) <= _FEW_ROWS and weight.numel() > 0 and rows.shape[1] == weight.shape[1]


class _WideResult(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _multiply(x, weight)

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
