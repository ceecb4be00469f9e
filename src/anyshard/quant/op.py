"""The low-bit product, and its registration as `torch.ops.anyshard.linear`."""

from collections.abc import Iterator
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard._buffers import check_storage
from anyshard._kernels import kernel_set
from anyshard.quant.codec import round_inputs, stored_values, to_columns, to_stored_inputs
from anyshard.quant.devices import triton_kernels
from anyshard.quant.format import PackedWeight
from anyshard.quant.packing import to_rows
from anyshard.quant.rotation import hadamard_by_product
from anyshard.spec.quant_format import BLOCK, PANEL, QuantFormat, count_panels, native_format
from anyshard.spec.schemes import WIDE_GROUP

# The most weights that are held as floats at a time.
_SLAB_WEIGHTS = 1 << 21
_DEVICE_SLAB_WEIGHTS = 1 << 25


def check_input(x: Tensor, k: int) -> None:
    if not x.is_floating_point():
        raise TypeError(f"a quantized layer takes a floating-point input, not {x.dtype}")
    if x.ndim == 0 or x.shape[-1] != k:
        raise ValueError(f"the layer takes {k} input features, but the input has shape {tuple(x.shape)}")


def check_devices(x: Tensor, *others: Tensor | None) -> None:
    device = x.device
    for other in others:
        if other is not None and other.device != device:
            raise RuntimeError(f"the input is on {device}, but the layer is on {other.device}")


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
    if bias is not None and bias.shape != (n,):
        raise ValueError(f"the layer has {n} outputs, but its bias has shape {tuple(bias.shape)}")
    if not (x.is_cpu and codes.is_cpu and scales.is_cpu and (bias is None or bias.is_cpu)):
        check_devices(x, codes, scales, column_scales, column_order, bias)
        weight.check()
        kernels = triton_kernels(x.device)
        return kernels.multiply(x, weight, bias) if kernels and n and x.numel() else multiply_in_torch(x, weight, bias)
    bias = None if bias is None else as_dense(bias, torch.float32)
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
    rounded = round_inputs(to_stored_inputs(ordered, weight.format, weight.column_scales), weight.format)
    out = torch.cat([rounded.flatten(-2) @ _stored(slab).flatten(1).T for slab in _channel_slabs(weight)], -1)
    return (out if bias is None else out + bias).to(x.dtype)


def _channel_slabs(weight: PackedWeight) -> Iterator[PackedWeight]:
    """A weight's output channels, some at a time."""
    check_weight_storage(weight)
    n, k = weight.format.n, weight.format.k
    panels = max(1, _DEVICE_SLAB_WEIGHTS // (PANEL * max(1, k)))
    for index, (codes, scales) in enumerate(zip(weight.codes.split(panels), weight.scales.split(panels))):
        channels = min(panels * PANEL, n - index * panels * PANEL)
        yield weight._replace(format=weight.format.sized(channels, k), codes=codes, scales=scales)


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
    """`grad @ dequantize(weight)`."""
    if (grad.requires_grad and torch.is_grad_enabled()) or _torch.are_transforms_active():
        return _to_inputs(_times_stored_in_torch(grad.float(), weight), weight).to(grad.dtype)
    if needs_dispatcher(grad):
        return linear_backward(grad, weight.codes, weight.scales, *op_arguments(weight))
    return _input_gradient(grad, weight)


def _input_gradient(grad: Tensor, weight: PackedWeight) -> Tensor:
    if (kernels := triton_kernels(grad.device)) and grad.numel() and weight.format.k:
        check_devices(grad, *weight[1:])
        weight.check()
        unrotated = weight._replace(column_scales=None)
        return to_columns(kernels.times_weight(grad, weight).unflatten(-1, (-1, BLOCK)), unrotated)
    times_stored = _times_stored if grad.is_cpu else _times_stored_in_torch
    return _to_inputs(times_stored(grad.float(), weight), weight).to(grad.dtype)


def _to_inputs(stored: Tensor, weight: PackedWeight) -> Tensor:
    """Rotates a product with the stored values, which is smaller than the weight."""
    return to_columns(stored.unflatten(-1, (weight.format.blocks, BLOCK)), weight, rotate=hadamard_by_product)


def _times_stored_in_torch(grad: Tensor, weight: PackedWeight) -> Tensor:
    slabs = list(_channel_slabs(weight))
    parts = grad.split([slab.format.n for slab in slabs], -1)
    return reduce(torch.add, (part @ _stored(slab).flatten(1) for part, slab in zip(parts, slabs)))


def _times_stored(grad: Tensor, weight: PackedWeight) -> Tensor:
    """Decodes a slab of columns at a time, so that no whole float weight is ever held."""
    quant_format = weight.format
    rows, columns = grad.reshape(grad.shape[:-1].numel(), quant_format.n), quant_format.blocks * BLOCK
    by_column = rows.new_empty(columns, len(rows))  # the product is a sixth faster this way round
    stride = (count_panels(quant_format.n) + 1) * PANEL  # one more, as a power of two would crowd few cache sets
    slab_blocks = max(1, _SLAB_WEIGHTS // (stride * WIDE_GROUP)) * WIDE_GROUP // BLOCK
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
        each.scheme,
    )


def weight_from(codes: Tensor, scales: Tensor, *arguments: Any) -> PackedWeight:
    """The inverse of `op_arguments`."""
    *settings, column_scales, column_order, scheme = arguments
    settings += column_scales is not None, column_order is not None, scheme
    quant_format = QuantFormat(*settings)
    return PackedWeight(quant_format, codes, scales, column_scales, column_order)


@torch.library.custom_op("anyshard::linear", mutates_args=())
def linear(
    x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None,
    n: int, k: int, bits: int, group_size: int | None, zero_point: bool, lead: int,
    column_scales: Tensor | None = None, column_order: Tensor | None = None, scheme: str | None = None,
) -> Tensor:  # fmt: skip
    return multiply(
        x,
        weight_from(codes, scales, n, k, bits, group_size, zero_point, lead, column_scales, column_order, scheme),
        bias,
    )


@linear.register_fake
def _linear_shape(x: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, n: int, k: int, *_: Any) -> Tensor:
    check_input(x, k)
    return x.new_empty((*x.shape[:-1], n))


@torch.library.custom_op("anyshard::linear_backward", mutates_args=())
def linear_backward(
    grad: Tensor, codes: Tensor, scales: Tensor,
    n: int, k: int, bits: int, group_size: int | None, zero_point: bool, lead: int,
    column_scales: Tensor | None, column_order: Tensor | None, scheme: str | None = None,
) -> Tensor:  # fmt: skip
    """An op of its own, or a compiler would trace the decoding of the whole weight."""
    weight = weight_from(codes, scales, n, k, bits, group_size, zero_point, lead, column_scales, column_order, scheme)
    found = _input_gradient(grad, weight)
    return (
        found.clone(memory_format=torch.contiguous_format) if k != weight.format.blocks * BLOCK else found.contiguous()
    )


@linear_backward.register_fake
def _backward_shape(grad: Tensor, codes: Tensor, scales: Tensor, n: int, k: int, *_: Any) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], k))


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
