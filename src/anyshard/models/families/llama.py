"""Llama, and models with its architecture, such as SmolLM2."""

from anyshard.models.families.family import DecoderSpec, Family

FAMILY = Family(
    model_type="llama",
    decoder=DecoderSpec(
        base_class="LlamaModel",
        causal_class="LlamaForCausalLM",
    ),
)
