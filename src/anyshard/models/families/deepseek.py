"""DeepSeek's latent attention. All heads read one cached latent, which each rank expands for its own heads."""

from anyshard.models.families.family import AttentionAttributes, Family
from anyshard.models.styles import OUTSIDE, PER_HEAD, REPLICATED, ROW, PerHead, Scattered

FAMILY = Family(
    model_type="deepseek_v3",
    relatives=("deepseek_v2", "deepseek_v32", "glm4_moe_lite", "glm_moe_dsa", "minicpm3", "youtu"),
    styles={
        "layers.*.self_attn.q_proj": PER_HEAD,
        "layers.*.self_attn.q_a_proj": OUTSIDE,
        "layers.*.self_attn.q_a_layernorm": OUTSIDE,
        "layers.*.self_attn.q_b_proj": PER_HEAD,
        # A part of its output goes straight into each head's key, so the region starts here.
        "layers.*.self_attn.kv_a_proj_with_mqa": Scattered(),
        "layers.*.self_attn.kv_a_layernorm": REPLICATED,
        "layers.*.self_attn.kv_b_proj": PerHead(reads_region=True),
        "layers.*.self_attn.indexer": OUTSIDE,
        "layers.*.self_attn.o_proj": ROW,
    },
    attention=AttentionAttributes(head_dim=("v_head_dim",)),
)
