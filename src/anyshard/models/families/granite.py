"""Granite, which scales its embeddings, its logits, and what each sublayer adds to the residual stream."""

from anyshard.models.families.family import DecoderSpec, Family

FAMILY = Family(
    model_type="granite",
    decoder=DecoderSpec(
        base_class="GraniteModel",
        causal_class="GraniteForCausalLM",
        logit_divisor="logits_scaling",
        input_scale="embedding_multiplier",
        sublayer_scale="residual_multiplier",
    ),
)
