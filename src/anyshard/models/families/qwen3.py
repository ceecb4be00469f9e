"""Qwen3, which normalizes each query and key head."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MlpReader, window_by_layer_type
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="qwen3",
    decoder=Architecture(
        base_class="Qwen3Model",
        causal_class="Qwen3ForCausalLM",
        blocks=(AttentionReader(window=window_by_layer_type, has_head_norms=True), MlpReader()),
    ),
)
