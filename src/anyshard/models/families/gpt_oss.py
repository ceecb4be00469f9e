"""gpt-oss, whose attention has a sink for each head."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MoeReader, window_by_layer_type
from anyshard.models.families.family import Family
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
    decoder=Architecture(
        base_class="GptOssModel",
        causal_class="GptOssForCausalLM",
        output_class="MoeModelOutputWithPast",
        blocks=(
            AttentionReader(window=window_by_layer_type, sinks="sinks"),
            MoeReader(router="mlp.router", is_clamped=True),
        ),
    ),
)
