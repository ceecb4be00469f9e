"""SmolLM3, some of whose layers have no rotary embedding."""

from anyshard.models.families.block_readers import Architecture, AttentionReader, MlpReader, window_by_layer_type
from anyshard.models.families.family import Family

FAMILY = Family(
    model_type="smollm3",
    decoder=Architecture(
        base_class="SmolLM3Model",
        causal_class="SmolLM3ForCausalLM",
        blocks=(
            AttentionReader(
                window=window_by_layer_type, rope_prefix=lambda attention: "" if attention.use_rope else None
            ),
            MlpReader(),
        ),
    ),
)
