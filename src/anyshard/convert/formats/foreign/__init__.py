"""Weights that other tools quantized. Each method's file reads its tensors as `ForeignMatrix` objects."""
