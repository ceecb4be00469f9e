"""Linear layers with 1 to 8 bit weights and int8 activations."""

from anyshard.quant.codec import encode
from anyshard.quant.convert import forbid_save_pretrained, quantize
from anyshard.quant.engine import kernel_name
from anyshard.quant.format import BLOCK, PANEL, QuantFormat, check_scales, to_panels, to_rows
from anyshard.quant.kinds import is_linear, is_plain_embedding, is_transposed, linear_shape
from anyshard.quant.layers import QuantizedEmbedding, QuantizedLinear, keep_embedding_scale

__all__ = [
    "BLOCK",
    "PANEL",
    "QuantFormat",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "check_scales",
    "encode",
    "forbid_save_pretrained",
    "is_linear",
    "is_plain_embedding",
    "is_transposed",
    "keep_embedding_scale",
    "kernel_name",
    "linear_shape",
    "quantize",
    "to_panels",
    "to_rows",
]
