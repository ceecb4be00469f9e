"""The low-bit products on NVIDIA GPUs, in Triton. Importing this package imports Triton."""

from anyshard.quant.gpu.entry_points import multiply, multiply_grouped
from anyshard.quant.gpu.gradient import times_weight

__all__ = ["multiply", "multiply_grouped", "times_weight"]
