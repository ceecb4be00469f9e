"""Reads the blocks of a model spec from transformers' modules. A family lists those that each of its layers has.

The defaults fit Llama. A model that computes anything else, such as clipped queries, must have no `Architecture`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from anyshard.models.experts import Stack, experts_spec
from anyshard.quant import linear_shape
from anyshard.spec.blocks import Attention, Block, Mlp, Moe
from anyshard.spec.components import Floats, Linear, Norm, Unsupported
from anyshard.spec.quant_format import QuantFormat

# By the name of the module's class.
_ACTIVATIONS = {"SiLU": "silu", "SiLUActivation": "silu", "NewGELUActivation": "gelu_tanh", "GELUTanh": "gelu_tanh"}


class Modules:
    """A model's modules by their full names. It notes which of them the spec has a place for."""

    def __init__(self, root: nn.Module, formats: Mapping[str, QuantFormat], norm_weight_offset: float) -> None:
        self.root, self.formats, self._norm_weight_offset = root, formats, norm_weight_offset
        self.described: set[str] = set()
        self.ropes: dict[str, int] = {}  # an index for each prefix of the RoPE module's attributes

    def take(self, name: str) -> Any:
        self.described.add(name)
        owner, _, member = name.rpartition(".")
        if (found := getattr(self.root.get_submodule(owner), member)) is None:
            raise Unsupported(f"it lacks {name}, which its family's blocks need")
        return found

    def floats(self, name: str) -> Floats:
        return Floats(name=name, shape=tuple(self.take(name).shape))

    def bias(self, name: str) -> Floats | None:
        return None if getattr(self.take(name), "bias", None) is None else self.floats(f"{name}.bias")

    def format(self, name: str) -> QuantFormat:
        if name not in self.formats:
            raise Unsupported(f"{name} is not quantized")
        return self.formats[name]

    def linear(self, name: str) -> Linear:
        return Linear(name=name, format=self.format(name).sized(*linear_shape(self.take(name))), bias=self.bias(name))

    def projection(self, layer: str, names: tuple[str, ...]) -> list[Linear]:
        linears = [self.linear(f"{layer}.{name}") for name in names]
        # The decoder sees only the total, which it divides equally between keys and values, or gate and up.
        if len({each.format.n for each in linears[-2:]}) > 1:
            raise Unsupported(f"{' and '.join(names[-2:])} differ in width")
        return linears

    def stack(self, owner: str, stack: Stack) -> Linear:
        name, bias = f"{owner}.{stack.name}", self.floats(f"{owner}.{stack.bias}") if stack.bias else None
        sized = self.format(name).sized(stack.outputs, stack.inputs)
        return Linear(name=name, format=sized, bias=bias, experts=stack.experts)

    def norm(self, name: str) -> Norm:
        """An `nn.LayerNorm` or an RMS norm, with `eps` or `variance_epsilon`."""
        norm = self.take(name)
        return Norm(
            weight=self.floats(f"{name}.weight"),
            bias=self.bias(name),
            epsilon=norm.eps if hasattr(norm, "eps") else norm.variance_epsilon,
            weight_offset=self._norm_weight_offset,
            subtracts_mean=isinstance(norm, nn.LayerNorm),
        )

    def optional_norm(self, layer: str, name: str | None) -> Norm | None:
        return None if name is None else self.norm(f"{layer}.{name}")


def _activation_of(module: nn.Module) -> Any:
    if (kind := type(module).__name__) not in _ACTIVATIONS:
        raise Unsupported(f"its activation is {kind}")
    return _ACTIVATIONS[kind]


@dataclass(frozen=True, kw_only=True)
class BlockReader:
    """Names are within a layer."""

    norm: str = "post_attention_layernorm"
    post_norm: str | None = None
    scale: str | None = None  # the layer's attribute that holds it

    def read(self, modules: Modules, layer: str, index: int, config: Any) -> Block:
        raise NotImplementedError

    def _residual(self, modules: Modules, layer: str) -> dict[str, Any]:
        return {
            "norm": modules.norm(f"{layer}.{self.norm}"),
            "post_norm": modules.optional_norm(layer, self.post_norm),
            "scale": modules.take(f"{layer}.{self.scale}") if self.scale else 1.0,
        }


def window_of_all_layers(config: Any, layer: int) -> int | None:
    return config.sliding_window


def window_by_layer_type(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


@dataclass(frozen=True, kw_only=True)
class AttentionReader(BlockReader):
    norm: str = "input_layernorm"
    module: str = "self_attn"  # with `head_dim`, `scaling`, `layer_idx` and `is_causal`. The names below are within it.
    qkv_proj: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    o_proj: str = "o_proj"
    has_head_norms: bool = False  # `q_norm` and `k_norm`
    softcap: str | None = None
    sinks: str | None = None
    # Given the config and a layer's index, how many tokens its queries see.
    window: Callable[[Any, int], int | None] = lambda config, layer: None
    # Given the module, what the RoPE module's `inv_freq` and `attention_scaling` start with, or None for no RoPE.
    rope_prefix: Callable[[Any], str | None] = lambda attention: ""

    def read(self, modules: Modules, layer: str, index: int, config: Any) -> Attention:
        name = f"{layer}.{self.module}"
        attention: Any = modules.root.get_submodule(name)
        if attention.layer_idx != index or not attention.is_causal:
            raise Unsupported(f"{name} is not causal, or uses another layer's cache")
        qkv_proj, o_proj = modules.projection(name, self.qkv_proj), modules.linear(f"{name}.{self.o_proj}")
        head_dim, prefix = attention.head_dim, self.rope_prefix(attention)
        return Attention(
            **self._residual(modules, layer),
            qkv_proj=qkv_proj,
            o_proj=o_proj,
            query_heads=o_proj.format.k // head_dim,
            kv_heads=(sum(each.format.n for each in qkv_proj) - o_proj.format.k) // (2 * head_dim),
            head_dim=head_dim,
            scaling=attention.scaling,
            query_norm=modules.norm(f"{name}.q_norm") if self.has_head_norms else None,
            key_norm=modules.norm(f"{name}.k_norm") if self.has_head_norms else None,
            rope=None if prefix is None else modules.ropes.setdefault(prefix, len(modules.ropes)),
            window=self.window(config, index),
            softcap=(getattr(attention, self.softcap) if self.softcap else None) or 0.0,
            sinks=modules.floats(f"{name}.{self.sinks}") if self.sinks else None,
        )


@dataclass(frozen=True, kw_only=True)
class MlpReader(BlockReader):
    up_proj: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down_proj: str = "mlp.down_proj"
    activation: str = "mlp.act_fn"
    is_gated: bool = True

    def read(self, modules: Modules, layer: str, index: int, config: Any) -> Mlp:
        return Mlp(
            **self._residual(modules, layer),
            up_proj=modules.projection(layer, self.up_proj),
            down_proj=modules.linear(f"{layer}.{self.down_proj}"),
            activation=_activation_of(modules.root.get_submodule(f"{layer}.{self.activation}")),
            gates="halves" if self.is_gated else "none",
        )


@dataclass(frozen=True, kw_only=True)
class MoeReader(MlpReader):
    """A layer that has no experts has a plain MLP."""

    router: str = "mlp.gate"  # with `weight` and `top_k`, and perhaps `bias`
    experts: str = "mlp.experts"  # with transformers' experts interface
    renormalizes: Callable[[Any], bool] = lambda router: True
    is_clamped: bool = False  # whether the experts have gpt-oss's activation, with `alpha` and `limit`

    def read(self, modules: Modules, layer: str, index: int, config: Any) -> Mlp:
        if self.experts not in dict(modules.root.get_submodule(layer).named_modules()):
            return super().read(modules, layer, index, config)
        name, router_name = f"{layer}.{self.experts}", f"{layer}.{self.router}"
        experts, router = modules.take(name), modules.take(router_name)
        spec: Any = experts_spec(experts) or experts.forward.spec  # which has it once the stacks are quantized
        return Moe(
            **self._residual(modules, layer),
            up_proj=[modules.stack(name, spec.up)],
            down_proj=modules.stack(name, spec.down),
            activation="clamped_swiglu" if self.is_clamped else _activation_of(experts.act_fn),
            slope=experts.alpha if self.is_clamped else 1.0,
            limit=experts.limit if self.is_clamped else 0.0,
            gates=spec.gates or "none",
            router_weight=modules.floats(f"{router_name}.weight"),
            router_bias=modules.bias(router_name),
            top_k=router.top_k,
            renormalizes=bool(self.renormalizes(router)),
        )


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """A model that lacks a part named here, or has weights in any other, is not native."""

    # The names of the base model's class, of the class that adds `lm_head`, and of the base model's output.
    base_class: str
    causal_class: str
    output_class: str = "BaseModelOutputWithPast"
    blocks: tuple[BlockReader, ...] = (AttentionReader(), MlpReader())
    # For a family whose config can make the model compute something else.
    applies_to: Callable[[Any], bool] = lambda config: True
    norm_weight_offset: float = 0.0
    # Attributes of the config, if there are any.
    logit_divisor: str | None = None
    logit_softcap: str | None = None
    # Parts of the base model.
    tokens: str = "embed_tokens"
    positions: str | None = None
    input_scale: str | None = None
    layers: str = "layers"
    final_norm: str = "norm"
    rope: str = "rotary_emb"
