"""gpt-oss, whose attention has a sink for each head."""

from anyshard.models.families.family import DecoderSpec, Family, MixtureSpec, window_by_layer_type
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
    decoder=DecoderSpec(
        base_class="GptOssModel",
        causal_class="GptOssForCausalLM",
        output_class="MoeModelOutputWithPast",
        window=window_by_layer_type,
        sinks="sinks",
        mixture=MixtureSpec(router="mlp.router", is_clamped=True),
    ),
)
