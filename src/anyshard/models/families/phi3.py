"""Phi-3. Its own `tp_plan` would gather around its fused layers."""

from anyshard.models.families.family import DecoderSpec, Family, window_of_all_layers
from anyshard.models.styles import FUSED_PAIR, FUSED_QKV, ROW

FAMILY = Family(
    model_type="phi3",
    styles={
        "layers.*.self_attn.qkv_proj": FUSED_QKV,
        "layers.*.self_attn.o_proj": ROW,
        "layers.*.mlp.gate_up_proj": FUSED_PAIR,
        "layers.*.mlp.down_proj": ROW,
    },
    decoder=DecoderSpec(
        base_class="Phi3Model",
        causal_class="Phi3ForCausalLM",
        window=window_of_all_layers,
        qkv_proj=("self_attn.qkv_proj",),
        up_proj=("mlp.gate_up_proj",),
        activation="mlp.activation_fn",
    ),
)
