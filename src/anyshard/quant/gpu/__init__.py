"""The low-bit products on NVIDIA GPUs, in Triton. Importing this package imports Triton."""

from anyshard.quant.gpu.gradient import times_weight
from anyshard.quant.gpu.products import multiply, multiply_grouped

__all__ = ["multiply", "multiply_grouped", "times_weight"]
