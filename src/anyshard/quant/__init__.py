"""Linear layers with 1 to 8 bit weights and int8 activations."""

from anyshard.quant.codec import encode
from anyshard.quant.format import BLOCK, PANEL, PackedWeight, QuantFormat, check_scales, count_panels, native_format
from anyshard.quant.kinds import is_linear, is_plain_embedding, is_transposed, linear_shape
from anyshard.quant.layers import (
    AbsentWeight,
    QuantizedEmbedding,
    QuantizedLinear,
    keep_embedding_scale,
    linear_from_packed,
    packed_weight,
)
from anyshard.quant.packed_module import PackedModule
from anyshard.quant.packing import pack, to_panels, to_rows
from anyshard.quant.stack import QuantizedStack

__all__ = [
    "BLOCK",
    "PANEL",
    "AbsentWeight",
    "PackedModule",
    "PackedWeight",
    "QuantFormat",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "QuantizedStack",
    "check_scales",
    "count_panels",
    "encode",
    "is_linear",
    "is_plain_embedding",
    "is_transposed",
    "keep_embedding_scale",
    "linear_from_packed",
    "linear_shape",
    "native_format",
    "pack",
    "packed_weight",
    "to_panels",
    "to_rows",
]
