"""What a transformers model consists of: its skeleton, matrices, experts and family, and its spec if it is native."""
