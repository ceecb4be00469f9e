"""The quantized weights of a layer's experts, and their grouped product."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from anyshard._buffers import allocate
from anyshard._kernels import kernel_set
from anyshard.quant import op
from anyshard.quant.format import PackedWeight, QuantFormat, native_format
from anyshard.quant.packed_module import PackedModule


class QuantizedStack(PackedModule):
    """One quantized weight for each expert, all of one format. A new stack's values are still to be written."""

    def __init__(self, experts: int, quant_format: QuantFormat) -> None:
        super().__init__()
        self._format, self._stack_shape = quant_format, (experts,)
        self.register_buffer("codes", allocate((experts, *quant_format.codes_shape), torch.int32))
        self.register_buffer("scales", allocate((experts, *quant_format.scales_shape), torch.int16))

    def weights(self) -> list[PackedWeight]:
        """Each expert's weight, which shares the stack's memory."""
        return [PackedWeight(self._format, codes, scales) for codes, scales in zip(self.codes, self.scales)]

    def forward(self, input: Tensor, rows: Tensor, experts: Tensor) -> Tensor:
        """Row `i` of the result is `input[rows[i]]` times the weight of `experts[i]`, in float32.

        It is fastest where each expert's rows are neighbours.
        """
        each = self._format
        if op.needs_dispatcher(input):
            sizes = each.n, each.k, each.bits, each.group_size, each.zero_point, each.lead
            return grouped_linear(input.float(), self.codes, self.scales, rows, experts, *sizes)
        return _multiply(input, self._buffers["codes"], self._buffers["scales"], rows, experts, each)  # type: ignore[arg-type]

    def dequantize(self) -> Tensor:
        """The float32 weights that the stack stands for, of shape (experts, outputs, inputs)."""
        return torch.stack([op.dequantize(each.codes, each.scales, self._format) for each in self.weights()])

    def extra_repr(self) -> str:
        each = self._format
        return f"experts={len(self.codes)}, in_features={each.k}, out_features={each.n}, bits={each.bits}"


def _multiply(
    x: Tensor, codes: Tensor, scales: Tensor, rows: Tensor, experts: Tensor, quant_format: QuantFormat
) -> Tensor:
    op.check_input(x, quant_format.k)
    x = op.as_dense(x, torch.float32)
    out = x.new_empty(rows.shape[0], quant_format.n)
    if x.is_cpu:
        rows, experts = op.as_dense(rows, torch.int64), op.as_dense(experts, torch.int64)
        kernel_set().multiply_grouped(native_format(quant_format), x, codes, scales, rows, experts, out)
    else:
        for expert, own in _groups(experts):
            out[own] = op.multiply_in_torch(x[rows[own]], codes[expert], scales[expert], None, quant_format)
    return out


def _groups(experts: Tensor) -> Iterator[tuple[int, Tensor]]:
    """Each expert that occurs, with a mask of its rows."""
    for expert in experts.unique().tolist():
        yield expert, experts == expert


@torch.library.custom_op("anyshard::grouped_linear", mutates_args=())
def grouped_linear(
    x: Tensor, codes: Tensor, scales: Tensor, rows: Tensor, experts: Tensor,
    n: int, k: int, bits: int, group_size: int | None, zero_point: bool, lead: int,
) -> Tensor:  # fmt: skip
    return _multiply(x, codes, scales, rows, experts, QuantFormat(n, k, bits, group_size, zero_point, lead))


@grouped_linear.register_fake
def _shape(x: Tensor, codes: Tensor, scales: Tensor, rows: Tensor, experts: Tensor, n: int, k: int, *_: Any) -> Tensor:
    op.check_input(x, k)
    return x.new_empty((rows.shape[0], n))


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:5])
    ctx.input_shape, ctx.quant_format = inputs[0].shape, QuantFormat(*inputs[5:])


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Gives the gradient of the input, with a float copy of one expert at a time."""
    codes, scales, rows, experts = ctx.saved_tensors
    grad_x = grad.new_zeros(ctx.input_shape)
    for expert, own in _groups(experts):
        weight = op.dequantize(codes[expert], scales[expert], ctx.quant_format)
        grad_x = grad_x.index_add(0, rows[own], grad[own] @ weight)
    return grad_x, *[None] * 10


grouped_linear.register_autograd(_backward, setup_context=_save_weights)
