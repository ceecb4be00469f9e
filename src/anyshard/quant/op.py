"""The low-bit product, and its registration as `torch.ops.anyshard.linear`."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard._buffers import check_storage
from anyshard._kernels import kernel_set
from anyshard.quant.codec import stored_values, to_columns, to_stored_inputs
from anyshard.quant.format import BLOCK, PANEL, PackedWeight, QuantFormat, count_panels, native_format
from anyshard.quant.packing import to_rows
from anyshard.quant.rotation import hadamard_by_product

_SLAB_WEIGHTS = 1 << 21


def check_input(x: Tensor, k: int) -> None:
    if not x.is_floating_point():
        raise TypeError(f"a quantized layer takes a floating-point input, not {x.dtype}")
    if x.ndim == 0 or x.shape[-1] != k:
        raise ValueError(f"the layer takes {k} input features, but the input has shape {tuple(x.shape)}")


def needs_dispatcher(x: Tensor, bias: Tensor | None = None) -> bool:
    """Whether a product must go through its registered op, which costs as much as a small layer's whole work."""
    is_tracked = (x.requires_grad or (bias is not None and bias.requires_grad)) and torch.is_grad_enabled()
    return is_tracked or type(x) is not Tensor or _torch.is_intercepted()


def multiply(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """Computes `x @ weight.T + bias`, outside autograd."""
    quant_format, codes, scales, column_scales, column_order = weight
    n, dtype = quant_format.n, x.dtype
    check_input(x, quant_format.k)
    # The kernels see any other fault, and sooner.
    if quant_format.rotated == (column_scales is None) or quant_format.permuted == (column_order is None):
        weight.check()
    if bias is not None:
        if bias.shape != (n,):
            raise ValueError(f"the layer has {n} outputs, but its bias has shape {tuple(bias.shape)}")
        bias = as_dense(bias, torch.float32)
    if not (x.is_cpu and codes.is_cpu and scales.is_cpu and (bias is None or bias.is_cpu)):
        if x.device != codes.device:
            raise RuntimeError(f"the input is on {x.device}, but the layer is on {codes.device}")
        weight.check()
        return multiply_in_torch(x, weight, bias)
    has_kernel_dtype = dtype is torch.float32 or dtype is torch.bfloat16
    x = as_dense(x, dtype if has_kernel_dtype else torch.float32)
    out = x.new_empty(*x.shape[:-1], n)
    try:
        kernel_set().multiply(native_format(quant_format), x, codes, scales, bias, out, column_scales, column_order)
    except (TypeError, ValueError):
        weight.check()  # whose error, if any, says more
        raise
    return out if has_kernel_dtype else out.to(dtype)


def as_dense(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """The tensor, or a copy, in a form that the kernels read."""
    if tensor.dtype is dtype and tensor.is_contiguous() and not tensor.is_neg():
        return tensor
    check_storage(tensor)
    return tensor.to(dtype).resolve_neg().contiguous()


def multiply_in_torch(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """Multiplies on a device with no kernel. It rounds activations as the kernels do, and dequantizes the weight."""
    ordered = x if weight.column_order is None else x[..., weight.column_order]
    blocks = to_stored_inputs(ordered, weight.format, weight.column_scales)
    step = blocks.abs().amax(-1, keepdim=True) / 127
    rounded = (blocks / step.where(step != 0, 1)).round() * step
    return torch.nn.functional.linear(rounded.flatten(-2), _stored(weight).flatten(1), bias).to(x.dtype)


def check_weight_storage(weight: PackedWeight) -> None:
    """For the paths that read a weight through torch, and so lack the kernels' own checks."""
    if not _torch.is_intercepted():  # a tracer's tensors have no storage
        for tensor in weight.tensors:
            check_storage(tensor)


def _stored(weight: PackedWeight) -> Tensor:
    check_weight_storage(weight)
    n = weight.format.n
    return stored_values(to_rows(weight.codes, n), to_rows(weight.scales, n), weight.format)


def dequantize(weight: PackedWeight) -> Tensor:
    return to_columns(_stored(weight), weight)


def input_gradient(grad: Tensor, weight: PackedWeight) -> Tensor:
    """`grad @ dequantize(weight)`, but it rotates the result, which is smaller than the weight."""
    is_tracked = grad.requires_grad and torch.is_grad_enabled()
    if is_tracked or type(grad) is not Tensor or not grad.is_cpu or _torch.is_intercepted():
        stored = grad.float() @ _stored(weight).flatten(1)
    else:
        stored = _times_stored(grad.float(), weight)
    blocks = stored.unflatten(-1, (weight.format.blocks, BLOCK))
    return to_columns(blocks, weight, rotate=hadamard_by_product).to(grad.dtype)


def _times_stored(grad: Tensor, weight: PackedWeight) -> Tensor:
    """Decodes a slab of columns at a time, so that no whole float weight is ever held."""
    quant_format = weight.format
    rows, columns = grad.reshape(grad.shape[:-1].numel(), quant_format.n), quant_format.blocks * BLOCK
    by_column = rows.new_empty(columns, len(rows))  # the product is a sixth faster this way round
    stride = (count_panels(quant_format.n) + 1) * PANEL  # one more, as a power of two would crowd few cache sets
    slab_blocks = max(1, _SLAB_WEIGHTS // (stride * BLOCK))
    buffer = rows.new_empty(min(slab_blocks * BLOCK, columns), stride)
    for first_block in range(0, quant_format.blocks, slab_blocks):
        part = by_column[first_block * BLOCK : (first_block + slab_blocks) * BLOCK]
        slab = buffer[: len(part)]
        kernel_set().decode(native_format(quant_format), weight.codes, weight.scales, first_block, slab)
        torch.mm(slab[:, : quant_format.n], rows.T, out=part)
    return by_column.T.contiguous().view(*grad.shape[:-1], columns)


def op_arguments(weight: PackedWeight) -> tuple[Any, ...]:
    """The last arguments of both registered ops, which describe the weight beyond its codes and scales."""
    each = weight.format
    return (
        each.n,
        each.k,
        each.bits,
        each.group_size,
        each.zero_point,
        each.lead,
        weight.column_scales,
        weight.column_order,
    )


def weight_from(codes: Tensor, scales: Tensor, *arguments: Any) -> PackedWeight:
    """The inverse of `op_arguments`."""
    *settings, column_scales, column_order = arguments
    quant_format = replace(QuantFormat(*settings), rotated=column_scales is not None, permuted=column_order is not None)
    return PackedWeight(quant_format, codes, scales, column_scales, column_order)


@torch.library.custom_op("anyshard::linear", mutates_args=())
def linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None,
    n: int, k: int, bits: int, group_size: int | None, zero_point: bool, lead: int,
    column_scales: Tensor | None = None, column_order: Tensor | None = None,
) -> Tensor:  # fmt: skip
    return multiply(
        x, weight_from(codes, scales, n, k, bits, group_size, zero_point, lead, column_scales, column_order), bias
    )


@linear.register_fake
def _linear_shape(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, n: int, k: int, *_: Any) -> Tensor:
    check_input(x, k)
    return x.new_empty((*x.shape[:-1], n))


def _save_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weight = weight_from(*inputs[1:3], *inputs[4:])
    ctx.save_for_backward(*weight[1:])
    ctx.quant_format = weight.format


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Gives the gradients of the input and the bias. The rounding of activations counts as the identity."""
    grad_x = grad_bias = None
    if ctx.needs_input_grad[0]:
        grad_x = input_gradient(grad, PackedWeight(ctx.quant_format, *ctx.saved_tensors))
    if ctx.needs_input_grad[3]:
        grad_bias = grad.unsqueeze(0).flatten(0, -2).sum(0)
    return grad_x, None, None, grad_bias, *[None] * (len(ctx.needs_input_grad) - 4)


linear.register_autograd(_linear_backward, setup_context=_save_weight)
