"""Llama, and models with its architecture, such as SmolLM2."""

from anyshard.models.families.spec import DecoderLayerSpec, Family

FAMILY = Family(model_type="llama", decoder_layer=DecoderLayerSpec(class_name="LlamaDecoderLayer"))
