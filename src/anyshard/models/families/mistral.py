"""Mistral, whose sliding window needs nothing here: the mask and the cache carry it."""

from anyshard.models.families.spec import DecoderLayerSpec, Family

FAMILY = Family(model_type="mistral", decoder_layer=DecoderLayerSpec(class_name="MistralDecoderLayer"))
