"""Granite's mixture of experts, which scales what each sublayer adds to the residual stream."""

from anyshard.models.families.spec import DecoderLayerSpec, Family, MixtureSpec

FAMILY = Family(
    model_type="granitemoe",
    decoder_layer=DecoderLayerSpec(
        class_name="GraniteMoeDecoderLayer",
        sublayer_scale="residual_multiplier",
        mixture=MixtureSpec(router="block_sparse_moe.router", experts="block_sparse_moe.experts"),
    ),
)
