"""Granite's mixture of experts, which scales what each sublayer adds to the residual stream."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MoeReader
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="granitemoe",
    decoder=Architecture(
        base_class="GraniteMoeModel",
        causal_class="GraniteMoeForCausalLM",
        output_class="MoeModelOutputWithPast",
        blocks=(
            AttentionReader(scale="residual_multiplier"),
            MoeReader(
                scale="residual_multiplier", router="block_sparse_moe.router", experts="block_sparse_moe.experts"
            ),
        ),
        logit_divisor="logits_scaling",
        input_scale="embedding_multiplier",
    ),
)
