"""Data parallelism: every rank holds the whole model, and a part of the batch."""

from anyshard.parallel.data.data_parallel import DataParallel
from anyshard.parallel.data.loaders import ShardSampler, lockstep

__all__ = ["DataParallel", "ShardSampler", "lockstep"]
