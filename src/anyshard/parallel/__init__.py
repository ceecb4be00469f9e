"""Data-parallel training, and layers whose weights are split over ranks."""

from anyshard.parallel.block import Block, share_dropout, sum_gradients
from anyshard.parallel.crossings import gather
from anyshard.parallel.data_parallel import DataParallel
from anyshard.parallel.layers import ColumnLinear, RowLinear, VocabEmbedding
from anyshard.parallel.loaders import ShardSampler, lockstep
from anyshard.parallel.split import Split

__all__ = [
    "Block",
    "ColumnLinear",
    "DataParallel",
    "RowLinear",
    "ShardSampler",
    "Split",
    "VocabEmbedding",
    "gather",
    "lockstep",
    "share_dropout",
    "sum_gradients",
]
