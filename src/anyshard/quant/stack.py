"""The quantized weights of a layer's experts, and their grouped product."""

from typing import Any

import torch
from torch import Tensor

from anyshard._kernels import kernel_set
from anyshard.quant import op
from anyshard.quant.devices import triton_kernels
from anyshard.quant.format import PackedWeight
from anyshard.quant.packed_module import PackedModule, set_packed_weight
from anyshard.spec.quant_format import native_format


class QuantizedStack(PackedModule):
    """One quantized weight for each expert, all of one format."""

    def __init__(self, weights: PackedWeight) -> None:
        """It shares the memory of `weights`, whose tensors have the experts along their first dim."""
        super().__init__()
        self._stack_shape = (len(weights.codes),)
        set_packed_weight(self, weights)

    def forward(self, input: Tensor, rows: Tensor, experts: Tensor) -> Tensor:
        """Row `i` of the result is `input[rows[i]]` times the weight of `experts[i]`, in float32.

        It is fastest where each expert's rows are neighbours.
        """
        weights = self._packed_weight()
        if op.needs_dispatcher(input):
            return grouped_linear(
                input.float(), weights.codes, weights.scales, rows, experts, *op.op_arguments(weights)
            )
        return _multiply(input, weights, rows, experts)

    def dequantize(self) -> Tensor:
        """The float32 weights that the stack stands for, of shape (experts, outputs, inputs)."""
        weights = self._packed_weight()
        return torch.stack([op.dequantize(weights.expert(index)) for index in range(len(self.codes))])

    def extra_repr(self) -> str:
        each = self._format
        return f"experts={len(self.codes)}, in_features={each.k}, out_features={each.n}, bits={each.bits}"


def _multiply(x: Tensor, weights: PackedWeight, rows: Tensor, experts: Tensor) -> Tensor:
    quant_format, codes, scales, column_scales, column_order = weights
    op.check_input(x, quant_format.k)
    rows, experts = op.as_dense(rows, torch.int64), op.as_dense(experts, torch.int64)
    if not (x.is_cpu and codes.is_cpu):
        return _multiply_on_device(x, weights, rows, experts)
    x = op.as_dense(x, torch.float32)
    out = x.new_empty(rows.shape[0], quant_format.n)
    kernel_set().multiply_grouped(
        native_format(quant_format), x, codes, scales, rows, experts, out, column_scales, column_order
    )
    return out


def _multiply_on_device(x: Tensor, weights: PackedWeight, rows: Tensor, experts: Tensor) -> Tensor:
    op.check_devices(x, *weights[1:], rows, experts)
    weights.check((len(weights.codes),))
    if rows.ndim != 1 or rows.shape != experts.shape:
        raise ValueError(f"each row needs one expert, but their lists have the shapes {rows.shape} and {experts.shape}")
    if (kernels := triton_kernels(x.device)) and len(rows) and x.numel() and weights.codes.numel():
        return kernels.multiply_grouped(x, weights, rows, experts)
    out = x.new_empty(len(rows), weights.format.n, dtype=torch.float32)
    for expert, own in _groups(experts).items():
        out[own] = op.multiply_in_torch(x[rows[own]].float(), weights.expert(expert), None)
    return out


def _groups(experts: Tensor) -> dict[int, Tensor]:
    """The places of each expert that occurs."""
    ordered, places = experts.sort(stable=True)
    chosen, counts = (each.tolist() for each in ordered.unique_consecutive(return_counts=True))
    return dict(zip(chosen, places.split(counts)))


@torch.library.custom_op("anyshard::grouped_linear", mutates_args=())
def grouped_linear(
    x: Tensor, codes: Tensor, scales: Tensor, rows: Tensor, experts: Tensor,
    n: int, k: int, bits: int, group_size: int | None, zero_point: bool, lead: int,
    column_scales: Tensor | None = None, column_order: Tensor | None = None, scheme: str | None = None,
) -> Tensor:  # fmt: skip
    weights = op.weight_from(
        codes, scales, n, k, bits, group_size, zero_point, lead, column_scales, column_order, scheme
    )
    return _multiply(x, weights, rows, experts)


@grouped_linear.register_fake
def _shape(x: Tensor, codes: Tensor, scales: Tensor, rows: Tensor, experts: Tensor, n: int, k: int, *_: Any) -> Tensor:
    op.check_input(x, k)
    return x.new_empty((rows.shape[0], n))


def _save_weights(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    weights = op.weight_from(*inputs[1:3], *inputs[5:])
    ctx.save_for_backward(*inputs[3:5], *weights[1:])
    ctx.input_shape, ctx.quant_format = inputs[0].shape, weights.format


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Gives the gradient of the input, one expert at a time."""
    rows, experts, *tensors = ctx.saved_tensors
    weights, grad_x = PackedWeight(ctx.quant_format, *tensors), grad.new_zeros(ctx.input_shape)
    if groups := _groups(experts):
        addends = torch.cat([op.input_gradient(grad[own], weights.expert(expert)) for expert, own in groups.items()])
        grad_x = grad_x.index_add(0, rows[torch.cat(list(groups.values()))], addends)
    return grad_x, *[None] * (len(ctx.needs_input_grad) - 1)


grouped_linear.register_autograd(_backward, setup_context=_save_weights)
