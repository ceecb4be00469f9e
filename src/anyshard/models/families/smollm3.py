"""SmolLM3, some of whose layers have no rotary embedding."""

from typing import Any

from anyshard.models.families.family import DecoderSpec, Family, window_by_layer_type


def _rotary_prefix(attention: Any) -> str | None:
    return "" if attention.use_rope else None


FAMILY = Family(
    model_type="smollm3",
    decoder=DecoderSpec(
        base_class="SmolLM3Model",
        causal_class="SmolLM3ForCausalLM",
        rotary_prefix=_rotary_prefix,
        window=window_by_layer_type,
    ),
)
