"""Data parallelism: every rank runs the whole model, on a part of the batch."""

from anyshard.parallel.data.batch_norm import has_batch_norm
from anyshard.parallel.data.data_parallel import DataParallel, batch_context
from anyshard.parallel.data.interop import after_sharding
from anyshard.parallel.data.loaders import lockstep
from anyshard.parallel.data.requests import serve_others
from anyshard.parallel.data.sampler import ShardSampler
from anyshard.parallel.data.sharding import is_data_shard, is_sharded, shard_parameters

__all__ = [
    "DataParallel",
    "ShardSampler",
    "after_sharding",
    "batch_context",
    "has_batch_norm",
    "is_data_shard",
    "is_sharded",
    "lockstep",
    "serve_others",
    "shard_parameters",
]
