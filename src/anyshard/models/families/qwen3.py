"""Qwen3, which normalizes each query and key head."""

from anyshard.models.families.spec import DecoderLayerSpec, Family

FAMILY = Family(
    model_type="qwen3",
    decoder_layer=DecoderLayerSpec(
        class_name="Qwen3DecoderLayer",
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
    ),
)
