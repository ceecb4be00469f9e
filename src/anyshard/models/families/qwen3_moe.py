"""Qwen3's mixture of experts, some of whose layers may have a plain MLP."""

from anyshard.models.families.family import DecoderSpec, Family, MixtureSpec, window_of_all_layers

FAMILY = Family(
    model_type="qwen3_moe",
    decoder=DecoderSpec(
        base_class="Qwen3MoeModel",
        causal_class="Qwen3MoeForCausalLM",
        output_class="MoeModelOutputWithPast",
        window=window_of_all_layers,
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        mixture=MixtureSpec(renormalizes=lambda router: router.norm_topk_prob),
    ),
)
