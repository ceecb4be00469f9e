"""Linear layers with 1 to 8 bit weights and int8 activations."""

from anyshard.quant.codec import encode, merged_format, requantize
from anyshard.quant.column_scales import (
    choose_column_scales,
    column_squares,
    is_better_unrotated,
    quantize_weights,
    sample_rows,
)
from anyshard.quant.feedback import ErrorFeedback
from anyshard.quant.format import (
    BLOCK,
    HALF_BLOCK,
    PANEL,
    WIDE_BITS,
    PackedWeight,
    QuantFormat,
    count_panels,
    is_finite,
    native_format,
)
from anyshard.quant.kinds import is_linear, is_plain_embedding, is_transposed, linear_shape
from anyshard.quant.layers import (
    AbsentWeight,
    QuantizedEmbedding,
    QuantizedLinear,
    keep_embedding_scale,
    linear_from_packed,
    quantize_linear,
)
from anyshard.quant.op import multiply
from anyshard.quant.packed_module import (
    PackedModule,
    accept_any_width,
    has_quantized_weights,
    packed_weight,
    replace_packed_weight,
    stored_scales_shape,
    tie,
)
from anyshard.quant.packing import pack, to_panels, to_rows
from anyshard.quant.rotation import as_floats
from anyshard.quant.stack import QuantizedStack

__all__ = [
    "BLOCK",
    "HALF_BLOCK",
    "PANEL",
    "WIDE_BITS",
    "AbsentWeight",
    "ErrorFeedback",
    "PackedModule",
    "PackedWeight",
    "QuantFormat",
    "QuantizedEmbedding",
    "QuantizedLinear",
    "QuantizedStack",
    "accept_any_width",
    "as_floats",
    "choose_column_scales",
    "column_squares",
    "count_panels",
    "encode",
    "has_quantized_weights",
    "is_better_unrotated",
    "is_finite",
    "is_linear",
    "is_plain_embedding",
    "is_transposed",
    "keep_embedding_scale",
    "linear_from_packed",
    "linear_shape",
    "merged_format",
    "multiply",
    "native_format",
    "pack",
    "packed_weight",
    "quantize_linear",
    "quantize_weights",
    "replace_packed_weight",
    "requantize",
    "sample_rows",
    "stored_scales_shape",
    "tie",
    "to_panels",
    "to_rows",
]
