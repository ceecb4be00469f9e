"""gpt-oss, whose attention has a sink for each head."""

from anyshard.models.families.spec import Family
from anyshard.models.styles import COLUMN, PER_HEAD, ROW, Sliced

FAMILY = Family(
    model_type="gpt_oss",
    styles={
        "layers.*.self_attn.q_proj": COLUMN,
        "layers.*.self_attn.k_proj": COLUMN,
        "layers.*.self_attn.v_proj": COLUMN,
        "layers.*.self_attn.sinks": Sliced(PER_HEAD),
        "layers.*.self_attn.o_proj": ROW,
    },
)
