"""What can be said about a family of models. The defaults fit Llama."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from anyshard.models.styles import Style


@dataclass(frozen=True, kw_only=True)
class AttentionAttributes:
    """The attributes in which an attention module keeps its sizes. Any that it lacks is passed over.

    The defaults have all of transformers' usual names, as they also serve a user's own module around its layers.
    """

    # A sublayer that has one of these is split by heads.
    head_dim: tuple[str, ...] = ("head_dim", "head_size")
    # So is one that has one of these, its number of heads, of which none then shares its keys with another.
    head_count: tuple[str, ...] = ()
    # The rest are set to this rank's numbers. The numbers of heads are also set in the config that the module sees.
    query_heads: tuple[str, ...] = ("num_heads", "num_attention_heads")
    kv_heads: tuple[str, ...] = ("num_key_value_heads",)
    queries_per_kv: tuple[str, ...] = ("num_key_value_groups",)
    # Sizes in proportion to the number of query heads. They may belong to a submodule, as "conv1d.groups" does.
    query_features: tuple[str, ...] = ("split_size",)


@dataclass(frozen=True, kw_only=True)
class MixtureSpec:
    """Names the parts of a mixture that takes the `top_k` experts of highest score, weighed by the scores' softmax."""

    router: str = "mlp.gate"  # with `weight` and `top_k`, and perhaps `bias`
    experts: str = "mlp.experts"  # with transformers' experts interface
    # Given the router, whether the chosen experts' weights are scaled to add up to 1.
    renormalizes: Callable[[Any], bool] = lambda router: True
    # Whether the experts have gpt-oss's activation, with `alpha` and `limit`, in place of `act_fn`.
    is_clamped: bool = False


def no_window(config: Any, layer: int) -> None:
    return None


def window_of_all_layers(config: Any, layer: int) -> int | None:
    return config.sliding_window


def window_by_layer_type(config: Any, layer: int) -> int | None:
    return config.sliding_window if config.layer_types[layer] == "sliding_attention" else None


def same_rotary_for_all(attention: Any) -> str:
    return ""


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    """Names the parts of a model for the native decoder, which computes this:

        x = input_scale * tokens(ids) + positions(position ids)
        for each layer:
            x = x + scale * after_attention(o_proj(attention(qkv_proj(before_attention(x)))))
            x = x + scale * after_mlp(down_proj(activation(up_proj(before_mlp(x)))))
        logits = softcap(lm_head(final_norm(x)) / divisor)

    A model that does anything else, such as clipping its queries, must have no spec. One that lacks a part named here,
    or has weights in any other, keeps its own `forward`, with a warning.
    """

    # The names of the base model's class, of the class that adds `lm_head`, and of the base model's output.
    base_class: str
    causal_class: str
    output_class: str = "BaseModelOutputWithPast"
    # For a family whose config can make the model compute something else.
    applies_to: Callable[[Any], bool] = lambda config: True
    # Attributes of the config, if there are any.
    logit_divisor: str | None = None
    logit_softcap: str | None = None

    # Parts of the base model.
    tokens: str = "embed_tokens"
    positions: str | None = None
    input_scale: str | None = None
    layers: str = "layers"
    final_norm: str = "norm"
    # It has `inv_freq` and `attention_scaling`, and turns the two halves of as much of each head as those cover.
    rotary: str | None = "rotary_emb"
    # Given a layer's attention, what those two names start with for it, or None if that layer turns nothing.
    rotary_prefix: Callable[[Any], str | None] = same_rotary_for_all
    # Given the config and a layer's index, how many tokens its queries see.
    window: Callable[[Any, int], int | None] = no_window

    # Parts of each layer. Its attention must have `head_dim`, `scaling`, `layer_idx` and `is_causal`.
    attention: str = "self_attn"
    softcap: str | None = None  # the attention's attribute that holds a cap on its scores
    sinks: str | None = None  # the attention's parameter that holds a score for each head
    # The layers of one projection read the same input, and their outputs are joined in this order. `qkv_proj` must
    # give all the queries, then all the keys, then all the values.
    qkv_proj: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    o_proj: str = "self_attn.o_proj"
    up_proj: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down_proj: str = "mlp.down_proj"
    # A module of SiLU, or of GELU in its tanh form, whose class `hf/native_parts.py` lists. If gated, it takes the
    # first half of the features, and multiplies the second.
    activation: str = "mlp.act_fn"
    is_gated: bool = True
    mixture: MixtureSpec | None = None  # takes the place of the MLP's parts, in a layer that has its experts
    sublayer_scale: str | None = None  # the layer's attribute that holds `scale`, which is otherwise 1
    # Each norm is an `nn.LayerNorm` or an RMS norm, with `eps` or `variance_epsilon`. None means that there is none.
    before_attention: str = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None
    query_norm: str | None = None  # of each head, before it is rotated
    key_norm: str | None = None
    norm_weight_offset: float = 0.0  # is added to each norm's weight


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that is known of one kind of model."""

    # As in its config.json.
    model_type: str
    # Other model types to which all that follows applies.
    relatives: tuple[str, ...] = ()
    # A style for each pattern of names of modules or parameters within the base model, where * is one part of a
    # name. They add to the config's `base_model_tp_plan`, and overrule it.
    styles: Mapping[str, Style] | None = None
    attention: AttentionAttributes = field(default_factory=AttentionAttributes)
    # Given the config, patterns as in fnmatch for layers whose weights are read only in a branch that is not taken.
    called_layers: Callable[[Any], tuple[str, ...]] = lambda config: ()
    # Without it, a quantized model decodes through transformers' own code, with a warning.
    decoder: DecoderSpec | None = None
    # The endings of stored names that no model reads. Old files hold attention masks and rotary tables.
    obsolete_weights: tuple[str, ...] = (".attn.bias", "masked_bias", "inv_freq")
