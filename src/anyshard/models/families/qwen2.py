"""Qwen2 and Qwen2.5."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MlpReader, window_by_layer_type
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="qwen2",
    decoder=Architecture(
        base_class="Qwen2Model",
        causal_class="Qwen2ForCausalLM",
        blocks=(AttentionReader(window=window_by_layer_type), MlpReader()),
    ),
)
