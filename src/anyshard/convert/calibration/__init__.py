"""Runs a model on text or examples, to learn how its weights are best quantized."""
