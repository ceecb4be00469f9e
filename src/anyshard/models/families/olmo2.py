"""OLMo 2 and 3, which normalize queries and keys across all heads. The heads are divided after those norms."""

from anyshard.models.families.family import Family
from anyshard.models.styles import COLUMN, OUTSIDE, ROW, Scattered

FAMILY = Family(
    model_type="olmo2",
    relatives=("olmo3", "olmoe", "olmo_hybrid", "flex_olmo", "minimax_m2"),
    styles={
        "layers.*.self_attn.q_proj": OUTSIDE,
        "layers.*.self_attn.q_norm": Scattered(COLUMN),
        "layers.*.self_attn.k_proj": OUTSIDE,
        "layers.*.self_attn.k_norm": Scattered(COLUMN),
        "layers.*.self_attn.v_proj": COLUMN,
        "layers.*.self_attn.o_proj": ROW,
    },
)
