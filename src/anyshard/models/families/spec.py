"""What can be said about a family of models. Every default is what Llama, or most of transformers, does."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from anyshard.models.styles import Style


@dataclass(frozen=True, kw_only=True)
class AttentionAttributes:
    """The attributes in which an attention module keeps its sizes. Any that it lacks is passed over."""

    # A sublayer that has one of these is split by heads.
    head_dim: tuple[str, ...] = ("head_dim", "head_size")
    # The rest are set to this rank's numbers. The numbers of heads are also set in the config that the module sees.
    query_heads: tuple[str, ...] = ("num_heads", "num_attention_heads")
    kv_heads: tuple[str, ...] = ("num_key_value_heads",)
    group_size: tuple[str, ...] = ("num_key_value_groups",)
    query_features: tuple[str, ...] = ("split_size",)


@dataclass(frozen=True, kw_only=True)
class DecoderLayerSpec:
    """Names the parts of a decoder layer for the fast path, which replaces its `forward` with this:

        h = x + after_attention(o_proj(attention(qkv_proj(before_attention(x)))))
        y = h + after_mlp(down_proj(activation(up_proj(before_mlp(h)))))

    Attention takes its scale from the module's `scaling`, and rotates the two halves of each head. A layer that
    does anything else, such as scaling a residual, must have no spec.
    """

    class_name: str
    attention: str = "self_attn"
    # The layers of one projection read the same input, and their outputs are joined in this order.
    qkv_proj: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    o_proj: str = "self_attn.o_proj"
    up_proj: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down_proj: str = "mlp.down_proj"
    # The module of SiLU, or of GELU in its tanh form. If gated, it takes the first half and multiplies the second.
    activation: str = "mlp.act_fn"
    is_gated: bool = True
    has_rotary: bool = True
    # Each norm is an `nn.LayerNorm` or an RMS norm. None means that the layer has none in that place.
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
    # A style for each pattern of module names within the base model, where * is one part of a name. Without
    # them, the config's `base_model_tp_plan` is used.
    styles: Mapping[str, Style] | None = None
    attention: AttentionAttributes = field(default_factory=AttentionAttributes)
    # Without it, a quantized model decodes through transformers' own code, with a warning.
    decoder_layer: DecoderLayerSpec | None = None
    # The endings of stored names that no model reads. Old files hold attention masks and rotary tables.
    obsolete_weights: tuple[str, ...] = (".attn.bias", "masked_bias", "inv_freq")
