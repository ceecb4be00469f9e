"""Runs the native decoder under a transformers model's `generate`."""
