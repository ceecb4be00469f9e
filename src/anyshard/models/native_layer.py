"""Describes a quantized decoder layer to the native code, and notices when the description goes stale."""

from dataclasses import dataclass, replace
from operator import attrgetter, is_
from typing import Any

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard._native import DecoderLayer, Norm, Projection
from anyshard.models.planner import Heads
from anyshard.parallel import ColumnLinear, RowLinear
from anyshard.quant import QuantizedLinear
from anyshard.quant.engine import engine
from anyshard.tensor import ShardedTensor


@dataclass(frozen=True)
class Anatomy:
    """The names of a decoder layer's parts. The defaults are Llama's."""

    attention: str = "self_attn"
    projections: tuple[str, ...] = (
        "self_attn.q_proj self_attn.k_proj self_attn.v_proj",
        "self_attn.o_proj",
        "mlp.gate_proj mlp.up_proj",
        "mlp.down_proj",
    )
    activation: str = "mlp.act_fn"
    # Before attention, before the MLP, after each of those, and of each query and key head.
    norms: tuple[str | None, ...] = ("input_layernorm", "post_attention_layernorm", None, None, None, None)
    norm_offset: float = 0.0
    rotates: bool = True


_LLAMA = Anatomy()
ANATOMIES = {
    "LlamaDecoderLayer": _LLAMA,
    "MistralDecoderLayer": _LLAMA,
    "Qwen2DecoderLayer": _LLAMA,
    "Qwen3DecoderLayer": replace(_LLAMA, norms=(*_LLAMA.norms[:4], "self_attn.q_norm", "self_attn.k_norm")),
    "Gemma2DecoderLayer": Anatomy(
        norms=(
            "input_layernorm",
            "pre_feedforward_layernorm",
            "post_attention_layernorm",
            "post_feedforward_layernorm",
            None,
            None,
        ),
        norm_offset=1.0,
    ),
    "Phi3DecoderLayer": Anatomy(
        projections=("self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"),
        activation="mlp.activation_fn",
    ),
    "GPT2Block": Anatomy(
        "attn",
        ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"),
        "mlp.act",
        ("ln_1", "ln_2", *[None] * 4),
        rotates=False,
    ),
}
_IS_SILU = {"SiLU": True, "SiLUActivation": True, "NewGELUActivation": False, "GELUTanh": False}
# Hooks from here do nothing for one token in inference, unless attention weights are asked for.
_HARMLESS_HOOKS = ("anyshard.", "transformers.utils.output_capturing")
_KNOWN_CODE = ("anyshard.", "torch.", "transformers.")
_forward_of = attrgetter("forward")


class _Unsupported(Exception):
    pass


class NativeLayer:
    """`native` is None if the layer has been changed into something that the native code does not know."""

    def __init__(self, layer: nn.Module, heads: Heads | None, kinds: dict[str, type]) -> None:
        """`kinds` are the classes of the layer's modules as they were loaded."""
        self.anatomy = anatomy = ANATOMIES[type(layer).__name__]
        self.attention: Any = attrgetter(anatomy.attention)(layer)
        modules = dict(layer.named_modules())
        inner = list(modules.values())[1:]
        self._tensors: list[Tensor] = []
        self._members = [
            (table, key) for each in modules.values() for table in _torch.member_tables(each) for key in table
        ]
        self._members += [(vars(each), "forward") for each in inner]
        self._members += [(vars(each), key) for each in inner for key, x in vars(each).items() if type(x) is float]
        self._classes = list({type(each) for each in modules.values()})
        self._hooks = list({id(table): table for each in inner for table in _torch.hook_tables(each)}.values())
        self.native: DecoderLayer | None = None
        try:
            hooks = [hook for table in self._hooks for hook in table.values()]
            _require(all(getattr(hook, "__module__", "").startswith(_HARMLESS_HOOKS) for hook in hooks))
            _require({name: type(each) for name, each in modules.items()} == kinds)
            _require(all(kind.forward.__module__.startswith(_KNOWN_CODE) for kind in self._classes))
            _require(not any("forward" in vars(each) for each in inner))
            self._describe(layer, anatomy, heads)
        except _Unsupported:
            pass
        self._tables, self._keys = zip(*self._members)
        self._expected = list(map(dict.get, self._tables, self._keys))
        self._numbers = self._current_numbers()
        self._storages = [tensor.untyped_storage() for tensor in self._tensors]  # so no address is ever reused

    def _current_numbers(self) -> list[int]:
        return [*map(len, self._hooks), *map(id, map(_forward_of, self._classes)), *map(Tensor.data_ptr, self._tensors)]

    def is_current(self) -> bool:
        members = map(dict.get, self._tables, self._keys)
        return all(map(is_, members, self._expected)) and self._numbers == self._current_numbers()

    def _describe(self, layer: nn.Module, anatomy: Anatomy, heads: Heads | None) -> None:
        groups = [[layer.get_submodule(name) for name in names.split()] for names in anatomy.projections]
        projections = [self._projection(group) for group in groups]
        (self.hidden, qkv), (mixed, _), (_, up), (inner, _) = (
            (_kernel(group[0]).in_features, sum(_kernel(each).out_features for each in group)) for group in groups
        )
        width: int = self.attention.head_dim
        self.head_width = width
        count, self.kv_heads = mixed // width, max(1, (qkv - mixed) // (2 * width))
        group, first = (heads.group, heads.first) if heads else (count // self.kv_heads, 0)
        self.qkv_width = (count + 2 * self.kv_heads) * width
        activation = type(attrgetter(anatomy.activation)(layer)).__name__
        _require(activation in _IS_SILU and not hasattr(layer, "crossattention"))
        norms = [
            self._norm(layer.get_submodule(name), self.hidden if place < 4 else width) if name else None
            for place, name in enumerate(anatomy.norms)
        ]
        softcap = getattr(self.attention, "attn_logit_softcapping", None) or 0.0
        sizes = self.hidden, width, count, self.kv_heads, group, first
        self.native = DecoderLayer(
            engine(), sizes, self.attention.scaling, softcap, _IS_SILU[activation], up > inner, projections, norms
        )

    def _address(self, tensor: Tensor | None, count: int) -> int:
        if tensor is None:
            return 0
        if isinstance(tensor, ShardedTensor):
            self._members.append((vars(tensor), "_local"))
            tensor = tensor._local
        self._tensors.append(tensor)
        _require(
            tensor.is_cpu and tensor.dtype is torch.float32 and tensor.is_contiguous() and tensor.shape == (count,)
        )
        return tensor.data_ptr()

    def _norm(self, norm: Any, width: int) -> Norm:
        epsilon = norm.eps if hasattr(norm, "eps") else norm.variance_epsilon
        weight, bias = self._address(norm.weight, width), self._address(getattr(norm, "bias", None), width)
        return Norm(weight, bias, epsilon, self.anatomy.norm_offset, isinstance(norm, nn.LayerNorm))

    def _projection(self, layers: list[Any]) -> Projection:
        projection = Projection()
        for layer in layers:
            kernel = _kernel(layer)
            quant_format, codes, scales = kernel._format, kernel.codes, kernel.scales
            self._tensors += codes, scales
            _require(
                codes.is_cpu
                and scales.is_cpu
                and replace(quant_format, n=0) == replace(_kernel(layers[0])._format, n=0)
            )
            quant_format.check(codes, scales)
            sizes = (
                quant_format.n,
                quant_format.k,
                quant_format.lead,
                quant_format.bits,
                quant_format.group_blocks,
                quant_format.zero_point,
            )
            projection.add_layer(*sizes, codes.data_ptr(), scales.data_ptr())
            # Where ranks share a KV head, each holds the whole bias.
            is_whole = isinstance(layer, ColumnLinear) and layer.split.runs is None
            bias = self._address(layer.bias, layer.split.size if is_whole else quant_format.n)
            for start, stop in layer.used if is_whole else [(0, quant_format.n)]:
                projection.add_bias(bias and bias + 4 * start, stop - start)
        return projection


def _kernel(layer: Any) -> QuantizedLinear:
    kernel = layer.kernel if isinstance(layer, (ColumnLinear, RowLinear)) else layer
    _require(type(kernel) is QuantizedLinear)
    return kernel  # type: ignore[return-value]


def _require(condition: bool) -> None:
    if not condition:
        raise _Unsupported
