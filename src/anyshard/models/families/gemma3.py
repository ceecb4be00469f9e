"""Gemma 3, whose sliding and full layers have rotary embeddings of their own."""

from typing import Any

from anyshard.models.families.family import DecoderSpec, Family, window_by_layer_type


def _rotary_prefix(attention: Any) -> str:
    return f"{attention.layer_type}_"


FAMILY = Family(
    model_type="gemma3_text",
    decoder=DecoderSpec(
        base_class="Gemma3TextModel",
        causal_class="Gemma3ForCausalLM",
        logit_softcap="final_logit_softcapping",
        rotary_prefix=_rotary_prefix,
        window=window_by_layer_type,
        after_attention="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        norm_weight_offset=1.0,
    ),
)
