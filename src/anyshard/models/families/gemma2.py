"""Gemma 2, which has a norm on each side of the attention and of the MLP."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MlpReader, window_by_layer_type
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="gemma2",
    decoder=Architecture(
        base_class="Gemma2Model",
        causal_class="Gemma2ForCausalLM",
        blocks=(
            AttentionReader(
                post_norm="post_attention_layernorm", window=window_by_layer_type, softcap="attn_logit_softcapping"
            ),
            MlpReader(norm="pre_feedforward_layernorm", post_norm="post_feedforward_layernorm"),
        ),
        applies_to=lambda config: not getattr(config, "use_bidirectional_attention", False),
        norm_weight_offset=1.0,
        logit_softcap="final_logit_softcapping",
    ),
)
