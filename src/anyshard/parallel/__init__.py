"""Data-parallel training, and layers whose weights are split over ranks."""

from anyshard.parallel.data.data_parallel import DataParallel
from anyshard.parallel.data.loaders import ShardSampler, lockstep
from anyshard.parallel.tensor.block import Block, share_dropout, sum_gradients
from anyshard.parallel.tensor.crossings import gather
from anyshard.parallel.tensor.layers import ColumnLinear, RowLinear, VocabEmbedding
from anyshard.parallel.tensor.split import Split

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
