"""Gemma 2, which has a norm on each side of the attention and of the MLP."""

from anyshard.models.families.spec import DecoderLayerSpec, Family

FAMILY = Family(
    model_type="gemma2",
    decoder_layer=DecoderLayerSpec(
        class_name="Gemma2DecoderLayer",
        softcap="attn_logit_softcapping",
        after_attention="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
        norm_weight_offset=1.0,
    ),
)
