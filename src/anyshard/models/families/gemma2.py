"""Gemma 2, which has a norm on each side of the attention and of the MLP."""

from anyshard.models.families.family import DecoderSpec, Family, window_by_layer_type

FAMILY = Family(
    model_type="gemma2",
    decoder=DecoderSpec(
        base_class="Gemma2Model",
        causal_class="Gemma2ForCausalLM",
        window=window_by_layer_type,
        logit_softcap="final_logit_softcapping",
        applies_to=lambda config: not getattr(config, "use_bidirectional_attention", False),
        softcap="attn_logit_softcapping",
        after_attention="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
        norm_weight_offset=1.0,
    ),
)
