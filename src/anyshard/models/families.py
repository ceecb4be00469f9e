"""How each family's linear layers may be cut."""

from collections.abc import Mapping

from torch import nn

COLUMN, ROW, SUMMED = "colwise", "rowwise", "replicated_with_grad_allreduce"
FUSED_QKV, FUSED_PAIR = "qkv_colwise", "packed_colwise"
STYLES = (COLUMN, ROW, FUSED_QKV, FUSED_PAIR, SUMMED)

# Families whose own `tp_plan` is missing, or gathers around its fused layers.
_PLANS = {
    "gpt2": {"h.*.attn.c_attn": FUSED_QKV, "h.*.attn.c_proj": ROW, "h.*.mlp.c_fc": COLUMN, "h.*.mlp.c_proj": ROW},
    "phi3": {
        "layers.*.self_attn.qkv_proj": FUSED_QKV,
        "layers.*.self_attn.o_proj": ROW,
        "layers.*.mlp.gate_up_proj": FUSED_PAIR,
        "layers.*.mlp.down_proj": ROW,
    },
}


def styles_of(model: nn.Module) -> Mapping[str, str]:
    """A style for each pattern of module names, in which * is one part of a name."""
    config = getattr(model, "config", None)
    own = _PLANS.get(getattr(config, "model_type", "")) or getattr(config, "base_model_tp_plan", None)
    if not own:
        raise ValueError("it has no tensor-parallel plan")
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    return {prefix + pattern: style for pattern, style in own.items() if style != "embedding_rowwise"}
