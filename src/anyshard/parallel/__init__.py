"""Layers whose weights are split over ranks."""

from anyshard.parallel.block import Block, share_dropout, sum_gradients
from anyshard.parallel.crossings import gather
from anyshard.parallel.layers import ColumnLinear, RowLinear, VocabEmbedding
from anyshard.parallel.split import Split

__all__ = [
    "Block", "ColumnLinear", "RowLinear", "Split", "VocabEmbedding", "gather", "share_dropout", "sum_gradients",
]  # fmt: skip
