"""Qwen2 and Qwen2.5."""

from anyshard.models.families.family import DecoderSpec, Family, window_by_layer_type

FAMILY = Family(
    model_type="qwen2",
    decoder=DecoderSpec(
        base_class="Qwen2Model",
        causal_class="Qwen2ForCausalLM",
        window=window_by_layer_type,
    ),
)
