"""Gemma 3, whose sliding and full layers have rotary embeddings of their own."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MlpReader, window_by_layer_type
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="gemma3_text",
    decoder=Architecture(
        base_class="Gemma3TextModel",
        causal_class="Gemma3ForCausalLM",
        blocks=(
            AttentionReader(
                post_norm="post_attention_layernorm",
                window=window_by_layer_type,
                has_head_norms=True,
                rope_prefix=lambda attention: f"{attention.layer_type}_",
            ),
            MlpReader(norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm"),
        ),
        norm_weight_offset=1.0,
        logit_softcap="final_logit_softcapping",
    ),
)
