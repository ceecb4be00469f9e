"""Mistral: Llama with a sliding window."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MlpReader, window_of_all_layers
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="mistral",
    decoder=Architecture(
        base_class="MistralModel",
        causal_class="MistralForCausalLM",
        blocks=(AttentionReader(window=window_of_all_layers), MlpReader()),
    ),
)
