"""Describes one of transformers' decoder layers, once it is quantized, to the native code."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from anyshard._kernels import kernel_set
from anyshard._native import ActivationFunction, DecoderLayer, HeadCounts, Linear, Norm, Router
from anyshard.models.families import DecoderLayerSpec, MixtureSpec
from anyshard.models.heads import Heads
from anyshard.models.hf.layer_code import ATTENTIONS
from anyshard.models.hf.snapshot import Snapshot
from anyshard.parallel.tensor import ColumnForward, is_harmless_hook, is_split
from anyshard.quant import PackedWeight, QuantizedLinear, QuantizedStack, native_format, packed_weight
from anyshard.tensor import ShardedTensor, get_local, get_spec

# By the name of the module's class.
_ACTIVATIONS = {
    "SiLU": ActivationFunction.SILU,
    "SiLUActivation": ActivationFunction.SILU,
    "NewGELUActivation": ActivationFunction.GELU_TANH,
    "GELUTanh": ActivationFunction.GELU_TANH,
}


class Unsupported(Exception):
    """The native code cannot compute this layer, or this call of it. The message says why."""


@dataclass(frozen=True)
class NativeLayer:
    """A native layer, with the numbers that its caller needs."""

    steps: DecoderLayer
    hidden_size: int
    head_dim: int
    kv_heads: int
    qkv_size: int
    softcap: float  # 0 for none


class ModuleCode(NamedTuple):
    """What decides which code one module runs."""

    kind: type[nn.Module]
    functions: dict[str, object]  # those that are set on the module itself


def code_of_modules(layer: nn.Module) -> dict[str, ModuleCode]:
    code = {}
    for name, module in layer.named_modules():
        functions = {key: value for key, value in vars(module).items() if callable(value) and key[0] != "_"}
        functions |= {key: value for key, value in vars(module).items() if callable(getattr(type(module), key, None))}
        code[name] = ModuleCode(type(module), functions)
    code[""].functions.pop("forward", None)  # the fast path itself
    return code


def require_unpatched(layer: nn.Module, snapshot: Snapshot, loaded: dict[str, ModuleCode]) -> None:
    """Raises Unsupported if the layer's modules run any code but what they were loaded with."""
    hooks = [hook for table in snapshot.hook_tables for hook in table.values()]
    if not all(map(is_harmless_hook, hooks)):
        raise Unsupported("one of its modules has a hook")
    current = code_of_modules(layer)
    if changed := [name for name in current | loaded if current.get(name) != loaded.get(name)]:
        raise Unsupported(f"{changed[0] or 'it'} has been patched or replaced, as an adapter does")
    if any(module.training and type(module) not in (QuantizedLinear, QuantizedStack) for module in layer.modules()):
        raise Unsupported("one of its modules is in training mode")


def describe(layer: nn.Module, spec: DecoderLayerSpec, heads: Heads | None) -> NativeLayer:
    """Makes the layer's native form, which shares its weights. `heads` is None if the layer is not split."""
    parts = tuple(f"{name}." for name in spec.weighted_parts)
    if unknown := [name for name in layer.state_dict(keep_vars=True) if not name.startswith(parts)]:
        raise Unsupported(f"its family's spec has no place for {unknown[0]}")
    try:
        return _describe(layer, spec, heads)
    except AttributeError as error:
        raise Unsupported(f"it lacks a part that its family's spec needs ({error})") from None


def _describe(layer: nn.Module, spec: DecoderLayerSpec, heads: Heads | None) -> NativeLayer:
    attention: Any = layer.get_submodule(spec.attention)
    if not spec.applies_to(attention.config):
        raise Unsupported("its family's spec does not cover its config")
    if attention.config.output_attentions:
        raise Unsupported("attention weights are asked for")
    if getattr(attention.config, "output_router_logits", False):
        raise Unsupported("router logits are asked for")
    if attention.config._attn_implementation not in ATTENTIONS:
        raise Unsupported(f"its attention is {attention.config._attn_implementation}")
    has_experts = spec.mixture is not None and spec.mixture.experts in dict(layer.named_modules())
    mlp = _mixture(layer, spec.mixture) if spec.mixture and has_experts else _mlp(layer, spec)

    head_dim = attention.head_dim
    o_proj = _quantized(layer, spec.o_proj)
    qkv_features = sum(_quantized(layer, name).out_features for name in spec.qkv_proj)
    query_heads = o_proj.in_features // head_dim
    kv_heads = max(1, (qkv_features - o_proj.in_features) // (2 * head_dim))
    native_heads = HeadCounts(
        head_dim=head_dim,
        query_count=query_heads,
        kv_count=kv_heads,
        queries_per_kv=heads.queries_per_kv if heads else query_heads // kv_heads,
        first=heads.first if heads else 0,
    )

    def optional_norm(name: str | None) -> Norm | None:
        return None if name is None else _norm(layer, name, spec)

    parts: dict[str, Any] = {
        "qkv_proj": _projection(layer, spec.qkv_proj),
        "o_proj": _projection(layer, (spec.o_proj,)),
        "before_attention": _norm(layer, spec.before_attention, spec),
        "before_mlp": _norm(layer, spec.before_mlp, spec),
        "after_attention": optional_norm(spec.after_attention),
        "after_mlp": optional_norm(spec.after_mlp),
        "query_norm": optional_norm(spec.query_norm),
        "key_norm": optional_norm(spec.key_norm),
    }
    try:
        steps = DecoderLayer(
            kernel_set(),
            heads=native_heads,
            scaling=attention.scaling,
            is_gated=spec.is_gated,
            sublayer_scale=getattr(layer, spec.sublayer_scale) if spec.sublayer_scale else 1.0,
            **mlp,
            **parts,
        )
    except ValueError as mismatch:  # each part is sound, but they do not fit together
        raise Unsupported(str(mismatch)) from None
    qkv_size = (query_heads + 2 * kv_heads) * head_dim
    return NativeLayer(steps, o_proj.out_features, head_dim, kv_heads, qkv_size, _softcap(attention, spec))


def _mlp(layer: nn.Module, spec: DecoderLayerSpec) -> dict[str, Any]:
    return {
        "activation": _activation(layer, spec.activation),
        "up_proj": _projection(layer, spec.up_proj),
        "down_proj": _projection(layer, (spec.down_proj,)),
    }


def _mixture(layer: nn.Module, spec: MixtureSpec) -> dict[str, Any]:
    router: Any = layer.get_submodule(spec.router)
    weight = _floats(router.weight, f"{spec.router}.weight", ndim=2)
    return {
        "activation": _activation(layer, f"{spec.experts}.act_fn"),
        "router": Router(
            weight=weight, experts=len(weight), top_k=router.top_k, renormalizes=bool(spec.renormalizes(router))
        ),
        "up_proj": [_stack(layer, f"{spec.experts}.gate_up_proj")],
        "down_proj": [_stack(layer, f"{spec.experts}.down_proj")],
    }


def _activation(layer: nn.Module, name: str) -> ActivationFunction:
    kind = type(layer.get_submodule(name)).__name__
    if kind not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {kind}")
    return _ACTIVATIONS[kind]


def _stack(layer: nn.Module, name: str) -> Linear:
    stack = attrgetter(name)(layer)
    if type(stack) is not QuantizedStack or not (stack.codes.is_cpu and stack.scales.is_cpu):
        raise Unsupported(f"{name} is not quantized, or not on the CPU")
    return _native_linear(packed_weight(stack), bias=[], stacked=len(stack.codes))


def _native_linear(weight: PackedWeight, bias: list[Tensor], stacked: int = 1) -> Linear:
    quant_format, codes, scales, column_scales = weight
    return Linear(
        format=native_format(quant_format),
        codes=codes,
        scales=scales,
        column_scales=column_scales,
        bias=bias,
        stacked=stacked,
    )


def _softcap(attention: Any, spec: DecoderLayerSpec) -> float:
    """Only eager attention caps the scores. transformers' sdpa refuses a cap, or in older releases ignores it."""
    if spec.softcap is None or attention.config._attn_implementation != "eager":
        return 0.0
    return getattr(attention, spec.softcap) or 0.0


def _quantized(layer: nn.Module, name: str) -> QuantizedLinear:
    module = layer.get_submodule(name)
    kernel = module.kernel if is_split(module) else module
    if type(kernel) is not QuantizedLinear:
        raise Unsupported(f"{name} is not quantized")
    if kernel is not module and kernel.bias is not None:
        raise Unsupported(f"{name} has a second bias, in its kernel")
    return kernel


def _projection(layer: nn.Module, names: tuple[str, ...]) -> list[Linear]:
    # The native code sees only the total, which it divides equally between keys and values, or gate and up.
    if len({_quantized(layer, name).out_features for name in names[-2:]}) > 1:
        raise Unsupported(f"{' and '.join(names[-2:])} differ in width")
    linears = []
    for name in names:
        weight = packed_weight(_quantized(layer, name))
        if not all(tensor.is_cpu for tensor in weight.tensors):
            raise Unsupported(f"{name} is not on the CPU")
        weight.check()
        linears.append(_native_linear(weight, _bias_pieces(layer.get_submodule(name), name)))
    return linears


def _bias_pieces(linear: Any, name: str) -> list[Tensor]:
    """The stretches of a layer's bias that belong to this rank's outputs."""
    if linear.bias is None:
        return []
    if not isinstance(linear.forward, ColumnForward):
        return [_floats(linear.bias, f"{name}.bias")]
    split = linear.forward.split
    if not isinstance(linear.bias, ShardedTensor) or get_spec(linear.bias).layout != (split.placement(0),):
        raise Unsupported(f"{name}.bias is not sharded as its layer is")
    local = _floats(get_local(linear.bias), f"{name}.bias")
    if split.runs is not None:
        return [local]
    # Where ranks share a KV head, each holds the whole bias.
    return [local[start:stop] for start, stop in linear.forward.used]


def _norm(layer: nn.Module, name: str, spec: DecoderLayerSpec) -> Norm:
    norm: Any = layer.get_submodule(name)
    if getattr(norm, "weight", None) is None:
        raise Unsupported(f"{name} has no weight")
    bias = getattr(norm, "bias", None)
    return Norm(
        weight=_floats(norm.weight, f"{name}.weight"),
        bias=None if bias is None else _floats(bias, f"{name}.bias"),
        epsilon=norm.eps if hasattr(norm, "eps") else norm.variance_epsilon,
        weight_offset=spec.norm_weight_offset,
        subtracts_mean=isinstance(norm, nn.LayerNorm),
    )


def _floats(tensor: Tensor, name: str, ndim: int = 1) -> Tensor:
    is_plain = not isinstance(tensor, ShardedTensor) and tensor.is_cpu and tensor.is_contiguous()
    if not (is_plain and tensor.dtype is torch.float32 and tensor.ndim == ndim):
        raise Unsupported(f"{name} is not a plain float32 {'vector' if ndim == 1 else 'matrix'} on the CPU")
    return tensor
