"""Granite, which scales its embeddings, its logits, and what each sublayer adds to the residual stream."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MlpReader
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="granite",
    decoder=Architecture(
        base_class="GraniteModel",
        causal_class="GraniteForCausalLM",
        blocks=(AttentionReader(scale="residual_multiplier"), MlpReader(scale="residual_multiplier")),
        logit_divisor="logits_scaling",
        input_scale="embedding_multiplier",
    ),
)
