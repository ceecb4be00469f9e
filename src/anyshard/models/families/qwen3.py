"""Qwen3, which normalizes each query and key head."""

from anyshard.models.families.family import DecoderSpec, Family, window_by_layer_type

FAMILY = Family(
    model_type="qwen3",
    decoder=DecoderSpec(
        base_class="Qwen3Model",
        causal_class="Qwen3ForCausalLM",
        window=window_by_layer_type,
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
    ),
)
