"""The quantized linear layer, and the embedding that shares its weight."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from anyshard._buffers import check_storage
from anyshard.quant import op
from anyshard.quant.codec import stored_values, to_columns
from anyshard.quant.column_scales import quantize_weights
from anyshard.quant.format import PackedWeight
from anyshard.quant.kinds import is_transposed
from anyshard.quant.packed_module import PackedModule, packed_weight, set_packed_weight
from anyshard.spec.quant_format import PANEL, QuantFormat
from anyshard.spec.widths import GroupSize, check_method, format_for


class QuantizedLinear(PackedModule):
    """A linear layer with 1 to 8 bit weights, which rounds its input to int8.

    `from_linear` makes one from a float layer. The constructor makes a zero weight, to load a state dict into.
    """

    _float_dtype = torch.float32  # that which its weight would have in floats

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        bits: int = 4,
        group_size: GroupSize = "auto",
        zero_point: bool = False,
        method: str | None = None,
    ) -> None:
        super().__init__()
        quant_format = _format_of(bits, group_size, zero_point, method).sized(out_features, in_features)
        codes = torch.zeros(quant_format.codes_shape, dtype=torch.int32)
        scales = torch.zeros(quant_format.scales_shape, dtype=torch.int16)
        column_scales = scales.new_zeros(quant_format.column_scales_shape) if quant_format.rotated else None
        set_packed_weight(self, PackedWeight(quant_format, codes, scales, column_scales))
        self.bias: Tensor | None
        self.register_parameter("bias", nn.Parameter(torch.zeros(out_features)) if bias else None)

    @classmethod
    def from_linear(
        cls,
        linear: nn.Linear,
        bits: int = 4,
        group_size: GroupSize = "auto",
        zero_point: bool = False,
        *,
        method: str | None = None,
    ) -> "QuantizedLinear":
        """Quantizes an `nn.Linear` or transformers' `Conv1D`, which is left as it was."""
        return quantize_linear(linear, _format_of(bits, group_size, zero_point, method), kind=cls)

    @property
    def in_features(self) -> int:
        return self._format.k

    @property
    def out_features(self) -> int:
        return self._format.n

    @property
    def bits(self) -> int:
        return self._format.bits

    @property
    def group_size(self) -> int | None:
        return self._format.group_size

    @property
    def zero_point(self) -> bool:
        return self._format.zero_point

    @property
    def method(self) -> str | None:
        """For wide groups "trellis" or "uniform", or the GGUF type that it holds, or else None."""
        return self._format.scheme

    @property
    def weight(self) -> object:
        """Not a tensor. Models such as T5 check for that, to tell a quantized layer from a float one."""
        return AbsentWeight(torch.Size((self.out_features, self.in_features)), self._float_dtype, self.codes.device)

    def forward(self, input: Tensor) -> Tensor:
        weight, bias = self._packed_weight(), self._parameters["bias"]
        if op.needs_dispatcher(input, bias):
            return op.linear(input, weight.codes, weight.scales, self.bias, *op.op_arguments(weight))
        return op.multiply(input, weight, bias)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "QuantizedLinear":
        self._float_dtype = fn(torch.empty(0, dtype=self._float_dtype)).dtype  # so that it follows `.to(dtype)`
        return super()._apply(fn, recurse)

    def dequantize(self) -> Tensor:
        """The float32 weight that the layer stands for, of shape (out_features, in_features)."""
        weight = self._packed_weight()
        weight.check()
        return op.dequantize(weight).contiguous()

    def extra_repr(self) -> str:
        names = ("in_features", "out_features", "bits", "group_size", "zero_point")
        settings = [*(f"{name}={getattr(self, name)}" for name in names), f"bias={self.bias is not None}"]
        settings += [f"{name}=True" for name in ("rotated", "permuted") if getattr(self._format, name)]
        return ", ".join(settings + [f"method={self.method}"] * bool(self._format.scheme))


def _format_of(bits: int, group_size: GroupSize, zero_point: bool, method: str | None) -> QuantFormat:
    check_method(method, bits, group_size, zero_point)
    return format_for(method, bits, group_size, bool(zero_point))


def quantize_linear(
    linear: nn.Linear,
    settings: QuantFormat,
    input_squares: Tensor | None = None,
    kind: type[QuantizedLinear] = QuantizedLinear,
) -> QuantizedLinear:
    """A new layer in an unsized format. With its inputs' mean squares, of shape (1, k), it may be rotated."""
    weight = linear.weight.T if is_transposed(linear) else linear.weight
    if type(weight.data) is not Tensor or weight.is_meta or not weight.is_floating_point():
        raise TypeError(
            f"only a plain floating-point weight can be quantized, not a {type(weight.data).__name__} "
            f"of {weight.dtype} on {weight.device}"
        )
    check_storage(weight)
    packed = quantize_weights(weight[None], settings, input_squares).expert(0)
    layer = linear_from_packed(packed, weight.dtype, kind)
    if not layer.scales.view(torch.float16)[:, :, 0].any() and weight.any():
        raise ValueError(f"weights of at most {weight.detach().abs().max():.3g} are too small for fp16 scales")
    if linear.bias is not None:
        layer.bias = nn.Parameter(linear.bias.detach().clone(), linear.bias.requires_grad)
    return layer.to(weight.device).train(linear.training)


def linear_from_packed(
    weight: PackedWeight, dtype: torch.dtype = torch.float32, kind: type[QuantizedLinear] = QuantizedLinear
) -> QuantizedLinear:
    """A layer with no bias that shares this weight's memory. `dtype` is that of the floats that it stands for."""
    layer = kind(0, 0, bias=False)
    layer._float_dtype = dtype
    set_packed_weight(layer, weight)
    return layer


@dataclass(frozen=True)
class AbsentWeight:
    """Stands for a quantized layer's `weight`, for code that only asks what to convert its input to."""

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"a quantized layer's weight is packed, and has no {name}. Call the layer's dequantize(), or leave the "
            "layer out with quantize's filter"
        )


class QuantizedEmbedding(nn.Module):
    """Looks up rows of a quantized layer's weight, so that a table needs no float copy."""

    table: QuantizedLinear
    like: Tensor

    def __init__(self, table: QuantizedLinear, dtype: torch.dtype, is_tied: bool = True) -> None:
        super().__init__()
        if is_tied:  # then it is no submodule: the output layer owns the weight, and moves and saves it once
            self.__dict__["table"] = table
        else:
            self.table = table
        self.num_embeddings, self.embedding_dim = table.out_features, table.in_features
        # An empty buffer follows `.to(dtype)`, and so tells which dtype to return.
        self.register_buffer("like", torch.empty(0, dtype=dtype, device=table.codes.device), persistent=False)

    @property
    def weight(self) -> object:
        return self.table.weight

    def forward(self, input: Tensor) -> Tensor:
        ids = input.flatten()
        if not torch.compiler.is_compiling() and ((ids < 0) | (ids >= self.num_embeddings)).any():
            raise IndexError(f"an id is outside the table's {self.num_embeddings} rows")
        panel, lane = ids // PANEL, ids % PANEL
        table = packed_weight(self.table)
        op.check_weight_storage(table)
        rows = to_columns(
            stored_values(table.codes[panel, :, :, lane], table.scales[panel, :, :, lane], table.format), table
        )
        return rows.to(self.like.dtype).reshape(*input.shape, self.embedding_dim)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, bits={self.table.bits}"


def keep_embedding_scale(layer: nn.Module, original: nn.Embedding) -> nn.Module:
    """Makes an embedding's replacement multiply by `embed_scale`, if the original does."""
    if type(original) is not nn.Embedding:
        layer.register_buffer("embed_scale", torch.as_tensor(original.embed_scale), persistent=False)
        layer.register_forward_hook(_scale_embedding)
    return layer


def _scale_embedding(layer: nn.Module, args: object, rows: Tensor) -> Tensor:
    return rows * layer.get_buffer("embed_scale").to(rows.dtype)
