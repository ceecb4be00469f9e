"""What computes a step on one rank: the native decoder, or a model's own code in transformers."""
