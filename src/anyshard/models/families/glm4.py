"""GLM-4. Its own `tp_plan` would gather around the MLP's fused layer, and lacks the optional norms of each head."""

from anyshard.models.families.family import Family
from anyshard.models.styles import FUSED_PAIR, REPLICATED, ROW

FAMILY = Family(
    model_type="glm4",
    relatives=("glm", "glm4_moe"),
    styles={
        "layers.*.self_attn.q_norm": REPLICATED,
        "layers.*.self_attn.k_norm": REPLICATED,
        "layers.*.mlp.gate_up_proj": FUSED_PAIR,
        "layers.*.mlp.down_proj": ROW,
    },
)
