"""Phi-3. Its own `tp_plan` would gather around its fused layers."""

from anyshard.models.families.spec import DecoderLayerSpec, Family
from anyshard.models.styles import FUSED_PAIR, FUSED_QKV, ROW

FAMILY = Family(
    model_type="phi3",
    styles={
        "layers.*.self_attn.qkv_proj": FUSED_QKV,
        "layers.*.self_attn.o_proj": ROW,
        "layers.*.mlp.gate_up_proj": FUSED_PAIR,
        "layers.*.mlp.down_proj": ROW,
    },
    decoder_layer=DecoderLayerSpec(
        class_name="Phi3DecoderLayer",
        qkv_proj=("self_attn.qkv_proj",),
        up_proj=("mlp.gate_up_proj",),
        activation="mlp.activation_fn",
    ),
)
