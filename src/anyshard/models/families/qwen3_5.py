"""Qwen3-Next, Qwen3.5 and their successors, which mix gated attention with gated delta nets.

A delta net is divided by its key heads, each with the value heads that read it, and so are its cached states.
"""

from anyshard.models.families.family import AttentionAttributes, Family
from anyshard.models.styles import COLUMN, OUTSIDE, PER_HEAD, REPLICATED, ROW, PerHead, Sliced
from anyshard.parallel.tensor import Split


class _DeltaQkv(PerHead):
    """Gives all queries, then all keys, then all values. The values are the inner features."""

    def fitting(self, size: int, inner: Split, kv: Split | None) -> Split | None:
        keys = inner.resized((size - inner.size) // 2)
        return keys and keys + keys + inner


FAMILY = Family(
    model_type="qwen3_5_text",
    relatives=("qwen3_next", "qwen3_5_moe_text", "qwen4_text", "qwen4_moe_text", "qwen4_exp_text"),
    styles={
        "layers.*.self_attn.q_proj": PER_HEAD,
        "layers.*.self_attn.k_proj": COLUMN,
        "layers.*.self_attn.v_proj": COLUMN,
        "layers.*.self_attn.q_norm": REPLICATED,
        "layers.*.self_attn.k_norm": REPLICATED,
        "layers.*.self_attn.indexer": OUTSIDE,
        "layers.*.self_attn.o_proj": ROW,
        "layers.*.linear_attn.in_proj_qkv": _DeltaQkv(),
        **{f"layers.*.linear_attn.in_proj_{name}": PER_HEAD for name in ("z", "b", "a", "qkvz", "ba")},
        "layers.*.linear_attn.conv1d": Sliced(_DeltaQkv()),
        "layers.*.linear_attn.dt_bias": Sliced(PER_HEAD),
        "layers.*.linear_attn.A_log": Sliced(PER_HEAD),
        "layers.*.linear_attn.norm": REPLICATED,
        "layers.*.linear_attn.out_proj": ROW,
    },
    attention=AttentionAttributes(
        head_count=("num_k_heads",),
        query_features=("num_k_heads", "num_v_heads", "key_dim", "value_dim", "conv_dim", "conv1d.groups"),
    ),
)
