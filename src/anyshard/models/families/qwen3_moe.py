"""Qwen3's mixture of experts, some of whose layers may have a plain MLP."""

from anyshard.models.families.spec import DecoderLayerSpec, Family, MixtureSpec

FAMILY = Family(
    model_type="qwen3_moe",
    decoder_layer=DecoderLayerSpec(
        class_name="Qwen3MoeDecoderLayer",
        query_norm="self_attn.q_norm",
        key_norm="self_attn.k_norm",
        mixture=MixtureSpec(renormalizes=lambda router: router.norm_topk_prob),
    ),
)
