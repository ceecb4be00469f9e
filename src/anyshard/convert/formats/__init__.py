"""Reads a model's config, tokenizer and weights from any format."""
