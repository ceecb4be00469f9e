"""Qwen2 and Qwen2.5."""

from anyshard.models.families.spec import DecoderLayerSpec, Family

FAMILY = Family(model_type="qwen2", decoder_layer=DecoderLayerSpec(class_name="Qwen2DecoderLayer"))
