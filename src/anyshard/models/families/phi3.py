"""Phi-3. Its own `tp_plan` would gather around its fused layers."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MlpReader, window_of_all_layers
from anyshard.models.families.family import Family
from anyshard.models.styles import FUSED_PAIR, FUSED_QKV, ROW

FAMILY = Family(
    model_type="phi3",
    styles={
        "layers.*.self_attn.qkv_proj": FUSED_QKV,
        "layers.*.self_attn.o_proj": ROW,
        "layers.*.mlp.gate_up_proj": FUSED_PAIR,
        "layers.*.mlp.down_proj": ROW,
    },
    decoder=Architecture(
        base_class="Phi3Model",
        causal_class="Phi3ForCausalLM",
        blocks=(
            AttentionReader(qkv_proj=("qkv_proj",), window=window_of_all_layers),
            MlpReader(up_proj=("mlp.gate_up_proj",), activation="mlp.activation_fn"),
        ),
    ),
)
