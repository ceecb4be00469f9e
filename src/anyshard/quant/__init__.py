"""Linear layers with 1 to 8 bit weights and int8 activations."""

from anyshard.quant.convert import quantize
from anyshard.quant.engine import kernel_name
from anyshard.quant.format import BLOCK, Format
from anyshard.quant.layers import QuantizedEmbedding, QuantizedLinear

__all__ = ["BLOCK", "Format", "QuantizedEmbedding", "QuantizedLinear", "kernel_name", "quantize"]
