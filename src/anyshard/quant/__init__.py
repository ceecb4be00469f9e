"""Linear layers with 1 to 8 bit weights and int8 activations."""

from anyshard.quant.codec import encode, merged_format, requantize
from anyshard.quant.column_scales import (
    choose_column_scales,
    column_scales_in,
    column_squares,
    is_better_unrotated,
    quantize_weights,
    sample_rows,
    shared_column_scales,
)
from anyshard.quant.feedback import ErrorFeedback, InputMoments
from anyshard.quant.format import PackedWeight, is_finite
from anyshard.quant.kinds import is_linear, is_plain_embedding, is_transposed, linear_shape
from anyshard.quant.layers import (
    AbsentWeight,
    QuantizedEmbedding,
    QuantizedLinear,
    keep_embedding_scale,
    linear_from_packed,
    quantize_linear,
)
from anyshard.quant.op import dequantize, multiply
from anyshard.quant.packed_module import (
    SCHEME_KEY,
    PackedModule,
    accept_any_width,
    has_quantized_weights,
    packed_weight,
    replace_packed_weight,
    stored_scales_dtype,
    stored_scales_shape,
    tie,
)
from anyshard.quant.packing import pack, to_panels, to_rows
from anyshard.quant.rotation import as_floats
from anyshard.quant.stack import QuantizedStack
from anyshard.spec.quant_format import BLOCK, HALF_BLOCK, LONG_BITS, PANEL, QuantFormat, count_panels, native_format
