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

    router: str = "mlp.gate"  # with `weight` and `top_k`
    # With `act_fn`, and the stacks `gate_up_proj`, whose first half is the gate, and `down_proj`.
    experts: str = "mlp.experts"
    # Given the router, whether the chosen experts' weights are scaled to add up to 1.
    renormalizes: Callable[[Any], bool] = lambda router: True


@dataclass(frozen=True, kw_only=True)
class DecoderLayerSpec:
    """Names the parts of a decoder layer for the fast path, which replaces its `forward` with this:

        h = x + scale * after_attention(o_proj(attention(qkv_proj(before_attention(x)))))
        y = h + scale * after_mlp(down_proj(activation(up_proj(before_mlp(h)))))

    A layer that does anything else, such as clipping its queries, must have no spec. One that lacks a part named here,
    or has weights in any other, keeps its own `forward`, with a warning.

    The attention module must have `head_dim`, `scaling`, `layer_idx` and `config`. Rotary tables come from the
    layer's `position_embeddings` argument, and turn the two halves of as much of each head as they cover.
    """

    class_name: str
    # For a family whose config can make the layer compute something else.
    applies_to: Callable[[Any], bool] = lambda config: True
    attention: str = "self_attn"
    softcap: str | None = None  # the attention's attribute that holds a cap on its scores
    # The layers of one projection read the same input, and their outputs are joined in this order. `qkv_proj` must
    # give all the queries, then all the keys, then all the values.
    qkv_proj: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    o_proj: str = "self_attn.o_proj"
    up_proj: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    down_proj: str = "mlp.down_proj"
    # A module of SiLU, or of GELU in its tanh form, whose class `hf/native_layer.py` lists. If gated, it takes the
    # first half of the features, and multiplies the second.
    activation: str = "mlp.act_fn"
    is_gated: bool = True
    mixture: MixtureSpec | None = None  # takes the place of the MLP's parts, in a layer that has its experts
    sublayer_scale: str | None = None  # the layer's attribute that holds `scale`, which is otherwise 1
    has_rotary: bool = True
    # Each norm is an `nn.LayerNorm` or an RMS norm, with `eps` or `variance_epsilon`. None means that there is none.
    before_attention: str = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str = "post_attention_layernorm"
    after_mlp: str | None = None
    query_norm: str | None = None  # of each head, before it is rotated
    key_norm: str | None = None
    norm_weight_offset: float = 0.0  # is added to each norm's weight

    @property
    def weighted_parts(self) -> set[str]:
        """The names of the linear layers, the norms, the router and the experts."""
        norms = self.before_attention, self.after_attention, self.before_mlp, self.after_mlp
        names = (*self.qkv_proj, self.o_proj, *self.up_proj, self.down_proj, *norms, self.query_norm, self.key_norm)
        mixture = (self.mixture.router, self.mixture.experts) if self.mixture else ()
        return {name for name in (*names, *mixture) if name is not None}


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
    decoder_layer: DecoderLayerSpec | None = None
    # The endings of stored names that no model reads. Old files hold attention masks and rotary tables.
    obsolete_weights: tuple[str, ...] = (".attn.bias", "masked_bias", "inv_freq")
