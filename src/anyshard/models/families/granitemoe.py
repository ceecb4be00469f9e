"""Granite's mixture of experts, which scales what each sublayer adds to the residual stream."""

from anyshard.models.families.family import DecoderSpec, Family, MixtureSpec

FAMILY = Family(
    model_type="granitemoe",
    decoder=DecoderSpec(
        base_class="GraniteMoeModel",
        causal_class="GraniteMoeForCausalLM",
        output_class="MoeModelOutputWithPast",
        logit_divisor="logits_scaling",
        input_scale="embedding_multiplier",
        sublayer_scale="residual_multiplier",
        mixture=MixtureSpec(router="block_sparse_moe.router", experts="block_sparse_moe.experts"),
    ),
)
