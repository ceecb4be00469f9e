"""Reads a model in any format, and quantizes it."""
