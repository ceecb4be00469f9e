"""Qwen3's mixture of experts, some of whose layers may have a plain MLP."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MoeReader, window_of_all_layers
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="qwen3_moe",
    decoder=Architecture(
        base_class="Qwen3MoeModel",
        causal_class="Qwen3MoeForCausalLM",
        output_class="MoeModelOutputWithPast",
        blocks=(
            AttentionReader(window=window_of_all_layers, has_head_norms=True),
            MoeReader(renormalizes=lambda router: router.norm_topk_prob),
        ),
    ),
)
