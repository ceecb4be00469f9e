"""The native decoder and its cache. They know nothing of transformers."""

from anyshard._native import Cache, Segment
from anyshard.decoder.batch_cache import BatchCache
from anyshard.decoder.stepping import PAGE_TOKENS, Decoder, DecoderSizes, count_pages

__all__ = ["PAGE_TOKENS", "BatchCache", "Cache", "Decoder", "DecoderSizes", "Segment", "count_pages"]
