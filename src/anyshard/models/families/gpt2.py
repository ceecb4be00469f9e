"""GPT-2, which has no `tp_plan` of its own."""

from anyshard.models.families.family import DecoderSpec, Family
from anyshard.models.styles import COLUMN, FUSED_QKV, ROW

FAMILY = Family(
    model_type="gpt2",
    styles={
        "h.*.attn.c_attn": FUSED_QKV,
        "h.*.attn.c_proj": ROW,
        "h.*.mlp.c_fc": COLUMN,
        "h.*.mlp.c_proj": ROW,
    },
    decoder=DecoderSpec(
        base_class="GPT2Model",
        causal_class="GPT2LMHeadModel",
        output_class="BaseModelOutputWithPastAndCrossAttentions",
        tokens="wte",
        positions="wpe",
        layers="h",
        final_norm="ln_f",
        rotary=None,
        attention="attn",
        qkv_proj=("attn.c_attn",),
        o_proj="attn.c_proj",
        up_proj=("mlp.c_fc",),
        down_proj="mlp.c_proj",
        activation="mlp.act",
        is_gated=False,
        before_attention="ln_1",
        before_mlp="ln_2",
    ),
)
