"""Mistral: Llama with a sliding window."""

from anyshard.models.families.family import DecoderSpec, Family, window_of_all_layers

FAMILY = Family(
    model_type="mistral",
    decoder=DecoderSpec(
        base_class="MistralModel",
        causal_class="MistralForCausalLM",
        window=window_of_all_layers,
    ),
)
