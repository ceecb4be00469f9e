"""`anyshard quantize` and `anyshard eval`."""
