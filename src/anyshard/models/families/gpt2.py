"""GPT-2, which has no `tp_plan` of its own."""

from anyshard.models.families.spec import DecoderLayerSpec, Family
from anyshard.models.styles import COLUMN, FUSED_QKV, ROW

FAMILY = Family(
    model_type="gpt2",
    styles={
        "h.*.attn.c_attn": FUSED_QKV,
        "h.*.attn.c_proj": ROW,
        "h.*.mlp.c_fc": COLUMN,
        "h.*.mlp.c_proj": ROW,
    },
    decoder_layer=DecoderLayerSpec(
        class_name="GPT2Block",
        attention="attn",
        qkv_proj=("attn.c_attn",),
        o_proj="attn.c_proj",
        up_proj=("mlp.c_fc",),
        down_proj="mlp.c_proj",
        activation="mlp.act",
        is_gated=False,
        has_rotary=False,
        before_attention="ln_1",
        before_mlp="ln_2",
    ),
)
