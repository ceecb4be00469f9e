"""Mixtral: Mistral's attention, and a mixture of experts."""

from anyshard.models.families.spec import DecoderLayerSpec, Family, MixtureSpec

FAMILY = Family(
    model_type="mixtral", decoder_layer=DecoderLayerSpec(class_name="MixtralDecoderLayer", mixture=MixtureSpec())
)
