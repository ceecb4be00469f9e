"""Mixtral: Mistral's attention, and a mixture of experts."""

from anyshard.models.families.family import DecoderSpec, Family, MixtureSpec, window_of_all_layers

FAMILY = Family(
    model_type="mixtral",
    decoder=DecoderSpec(
        base_class="MixtralModel",
        causal_class="MixtralForCausalLM",
        output_class="MoeModelOutputWithPast",
        window=window_of_all_layers,
        mixture=MixtureSpec(),
    ),
)
