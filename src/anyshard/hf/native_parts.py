"""Describes single modules of a quantized model to the native decoder."""

from typing import Any

import torch
from torch import Tensor, nn

from anyshard._native import Activation, ActivationFunction, Embedding, Linear, Norm
from anyshard.layout import total
from anyshard.parallel.tensor import ColumnForward, GatheringRowForward, Split, is_split
from anyshard.quant import (
    PackedWeight,
    QuantizedEmbedding,
    QuantizedLinear,
    QuantizedStack,
    is_plain_embedding,
    native_format,
    packed_weight,
)
from anyshard.tensor import ShardedTensor, get_local, get_spec

# By the name of the module's class.
_ACTIVATIONS = {
    "SiLU": ActivationFunction.SILU,
    "SiLUActivation": ActivationFunction.SILU,
    "NewGELUActivation": ActivationFunction.GELU_TANH,
    "GELUTanh": ActivationFunction.GELU_TANH,
}


class Unsupported(Exception):
    """The native decoder cannot compute this model, or this call of it. The message says why."""


def counts_of(split: Split) -> list[int]:
    return [total(used) for used in split.used]


def floats(tensor: Tensor, name: str, ndim: int = 1) -> Tensor:
    is_plain = not isinstance(tensor, ShardedTensor) and tensor.is_cpu and tensor.is_contiguous()
    if not (is_plain and tensor.dtype is torch.float32 and tensor.ndim == ndim):
        raise Unsupported(f"{name} is not a plain float32 {'vector' if ndim == 1 else 'matrix'} on the CPU")
    return tensor


def own_part(parameter: Tensor, name: str, split: Split | None, dim: int = 0) -> Tensor:
    """This rank's shard of a parameter that `split` shards along `dim`, or the whole if there is no split."""
    if split is None:
        return parameter
    if not isinstance(parameter, ShardedTensor) or get_spec(parameter).layout != (split.placement(dim),):
        raise Unsupported(f"{name} is not sharded as its layer is")
    return get_local(parameter)


def describe_activation(module: nn.Module) -> Activation:
    kind = type(module).__name__
    if kind not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {kind}")
    return Activation(_ACTIVATIONS[kind])


def describe_norm(norm: Any, name: str, weight_offset: float) -> Norm:
    if getattr(norm, "weight", None) is None:
        raise Unsupported(f"{name} has no weight")
    bias = getattr(norm, "bias", None)
    return Norm(
        weight=floats(norm.weight, f"{name}.weight"),
        bias=None if bias is None else floats(bias, f"{name}.bias"),
        epsilon=norm.eps if hasattr(norm, "eps") else norm.variance_epsilon,
        weight_offset=weight_offset,
        subtracts_mean=isinstance(norm, nn.LayerNorm),
    )


def kernel_of(linear: Any, name: str) -> QuantizedLinear:
    """The quantized layer that holds this rank's part of a linear layer."""
    kernel = linear.kernel if is_split(linear) else linear
    if type(kernel) is not QuantizedLinear:
        raise Unsupported(f"{name} is not quantized")
    if kernel is not linear and kernel.bias is not None:
        raise Unsupported(f"{name} has a second bias, in its kernel")
    return kernel


def describe_linear(linear: Any, name: str) -> Linear:
    return _describe_weight(packed_weight(kernel_of(linear, name)), name, _bias_pieces(linear, f"{name}.bias"))


def describe_stack(stack: Any, name: str, biases: list[Tensor]) -> Linear:
    if type(stack) is not QuantizedStack:
        raise Unsupported(f"{name} is not quantized")
    return _describe_weight(packed_weight(stack), name, biases, (len(stack.codes),))


def _describe_weight(weight: PackedWeight, name: str, bias: list[Tensor], stack_shape: tuple[int, ...] = ()) -> Linear:
    if not all(tensor.is_cpu for tensor in weight.tensors):
        raise Unsupported(f"{name} is not on the CPU")
    weight.check(stack_shape)
    return Linear(
        format=native_format(weight.format),
        codes=weight.codes,
        scales=weight.scales,
        column_scales=weight.column_scales,
        column_order=weight.column_order,
        bias=bias,
        stacked=stack_shape[0] if stack_shape else 1,
    )


def whole_bias(linears: list[tuple[Any, str]]) -> Tensor:
    """Of this rank's outputs of these named layers, end to end, with zeros where there is none."""
    zeros = [torch.zeros(kernel_of(*each).out_features, device="cpu") for each in linears]
    return torch.cat([piece for each, none in zip(linears, zeros) for piece in _bias_pieces(*each) or [none]])


def _bias_pieces(linear: Any, name: str) -> list[Tensor]:
    """The stretches of a layer's bias that belong to this rank's outputs."""
    forward = linear.forward
    if linear.bias is None:
        return []
    if isinstance(forward, GatheringRowForward):
        return [floats(linear.bias, name)[start:stop] for start, stop in forward.outputs.used[forward.context.rank]]
    if not isinstance(forward, ColumnForward):
        return [floats(linear.bias, name)]
    local = floats(own_part(linear.bias, name, forward.split), name)
    if forward.split.runs is not None:
        return [local]
    # Where ranks share a KV head, each holds the whole bias.
    return [local[start:stop] for start, stop in forward.used]


def describe_embedding(embedding: Any, name: str) -> Embedding:
    split = embedding.forward.split if is_split(embedding) else None
    kernel = embedding.kernel if split else embedding
    table: Linear | Tensor
    if type(kernel) is QuantizedEmbedding:
        if kernel.like.dtype is not torch.float32:
            raise Unsupported(f"it needs float32 activations, not {kernel.like.dtype}")
        table, rows = _describe_weight(packed_weight(kernel.table), name, []), kernel.num_embeddings
    elif (split or is_plain_embedding(embedding)) and embedding.max_norm is None:
        table = floats(own_part(embedding.weight, f"{name}.weight", split), f"{name}.weight", ndim=2)
        rows = len(table)
    else:
        raise Unsupported(f"{name} is not a plain embedding")
    scale = 1.0 if type(embedding) is nn.Embedding else float(getattr(embedding, "embed_scale", 1.0))
    return Embedding(table=table, rows=counts_of(split) if split else [rows], scale=scale)
