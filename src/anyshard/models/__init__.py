"""transformers models, split over ranks and optionally quantized."""

from anyshard.models.loading import from_pretrained
from anyshard.models.splitting import parallelize

__all__ = ["from_pretrained", "parallelize"]
