"""The low-bit product, and its registration as `torch.ops.anyshard.linear`."""

from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard._buffers import check_storage
from anyshard._kernels import kernel_set
from anyshard.quant.codec import decode
from anyshard.quant.format import BLOCK, QuantFormat, native_format
from anyshard.quant.packing import to_rows


def check_input(x: Tensor, k: int) -> None:
    if not x.is_floating_point():
        raise TypeError(f"a quantized layer takes a floating-point input, not {x.dtype}")
    if x.ndim == 0 or x.shape[-1] != k:
        raise ValueError(f"the layer takes {k} input features, but the input has shape {tuple(x.shape)}")


def needs_dispatcher(x: Tensor, bias: Tensor | None = None) -> bool:
    """Whether a product must go through its registered op, which costs as much as a small layer's whole work."""
    is_tracked = (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled()
    return is_tracked or type(x) is not Tensor or _torch.is_intercepted()


def multiply(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, quant_format: QuantFormat) -> Tensor:
    """Computes `x @ weight.T + bias`, outside autograd."""
    n, dtype = quant_format.n, x.dtype
    check_input(x, quant_format.k)
    quant_format.check(codes, scales)
    if bias is not None:
        if bias.shape != (n,):
            raise ValueError(f"the layer has {n} outputs, but its bias has shape {tuple(bias.shape)}")
        bias = as_dense(bias, torch.float32)
    if not (x.is_cpu and codes.is_cpu and scales.is_cpu and (bias is None or bias.is_cpu)):
        if x.device != codes.device:
            raise RuntimeError(f"the input is on {x.device}, but the layer is on {codes.device}")
        return multiply_in_torch(x, codes, scales, bias, quant_format)
    has_kernel_dtype = dtype is torch.float32 or dtype is torch.bfloat16
    x = as_dense(x, dtype if has_kernel_dtype else torch.float32)
    out = x.new_empty(*x.shape[:-1], n)
    kernel_set().multiply(native_format(quant_format), x, codes, scales, bias, out)
    return out if has_kernel_dtype else out.to(dtype)


def as_dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor, or a copy, in a form that the kernels read."""
    if tensor.dtype is dtype and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    check_storage(tensor)
    return tensor.to(dtype).resolve_neg().contiguous()


def multiply_in_torch(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, quant_format: QuantFormat
) -> Tensor:
    """Multiplies on a device with no kernel. It rounds activations as the kernels do, and dequantizes the weight."""
    spare = quant_format.blocks * BLOCK - quant_format.lead - quant_format.k
    blocks = torch.nn.functional.pad(x.float(), (quant_format.lead, spare)).unflatten(-1, (quant_format.blocks, BLOCK))
    step = blocks.abs().amax(-1, keepdim=True) / 127
    rounded = (
        ((blocks / step.where(step != 0, 1)).round() * step).flatten(-2).narrow(-1, quant_format.lead, quant_format.k)
    )
    return torch.nn.functional.linear(rounded, dequantize(codes, scales, quant_format), bias).to(x.dtype)


def check_weight_storage(codes: Tensor, scales: Tensor) -> None:
    """For the paths that read a weight through torch, and so lack the kernels' own checks."""
    if not _torch.is_intercepted():  # a tracer's tensors have no storage
        check_storage(codes)
        check_storage(scales)


def dequantize(codes: Tensor, scales: Tensor, quant_format: QuantFormat) -> Tensor:
    check_weight_storage(codes, scales)
    return decode(to_rows(codes, quant_format.n), to_rows(scales, quant_format.n), quant_format)


@torch.library.custom_op("anyshard::linear", mutates_args=())
def linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None,
    n: int, k: int, bits: int, group_size: int | None, zero_point: bool, lead: int,
) -> Tensor:  # fmt: skip
    return multiply(x, codes, scales, bias, QuantFormat(n, k, bits, group_size, zero_point, lead))


@linear.register_fake
def _linear_shape(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, n: int, k: int, *_: Any) -> Tensor:
    check_input(x, k)
    return x.new_empty((*x.shape[:-1], n))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:3])
    ctx.quant_format = QuantFormat(*inputs[4:])


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Gives the gradients of the input and the bias. The rounding of activations counts as the identity."""
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        codes, scales = ctx.saved_tensors
        grad_x = (grad.float() @ dequantize(codes, scales, ctx.quant_format)).to(grad.dtype)
    if ctx.needs_input_grad[3]:
        grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0)
    return grad_x, None, None, grad_bias, *[None] * 6


linear.register_autograd(_linear_backward, setup_context=_save_weight)
