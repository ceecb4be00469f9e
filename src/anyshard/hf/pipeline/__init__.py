"""Pipeline parallelism for transformers models."""
