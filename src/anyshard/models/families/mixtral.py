"""Mixtral: Mistral's attention, and a mixture of experts."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MoeReader, window_of_all_layers
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="mixtral",
    decoder=Architecture(
        base_class="MixtralModel",
        causal_class="MixtralForCausalLM",
        output_class="MoeModelOutputWithPast",
        blocks=(AttentionReader(window=window_of_all_layers), MoeReader()),
    ),
)
