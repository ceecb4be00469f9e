"""GPT-2, which has no `tp_plan` of its own."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MlpReader
from anyshard.models.families.family import Family
from anyshard.models.styles import COLUMN, FUSED_QKV, ROW

FAMILY = Family(
    model_type="gpt2",
    styles={
        "h.*.attn.c_attn": FUSED_QKV,
        "h.*.attn.c_proj": ROW,
        "h.*.mlp.c_fc": COLUMN,
        "h.*.mlp.c_proj": ROW,
    },
    decoder=Architecture(
        base_class="GPT2Model",
        causal_class="GPT2LMHeadModel",
        output_class="BaseModelOutputWithPastAndCrossAttentions",
        blocks=(
            AttentionReader(
                norm="ln_1", module="attn", qkv_proj=("c_attn",), o_proj="c_proj", rope_prefix=lambda _: None
            ),
            MlpReader(norm="ln_2", up_proj=("mlp.c_fc",), down_proj="mlp.c_proj", activation="mlp.act", is_gated=False),
        ),
        tokens="wte",
        positions="wpe",
        layers="h",
        final_norm="ln_f",
    ),
)
