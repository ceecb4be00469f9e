"""Data parallelism in which each rank holds only a share of the parameters, and gathers the rest as it needs them."""

from anyshard.parallel.data.sharding.gathering import ShardedParameters, is_sharded
from anyshard.parallel.data.sharding.layouts import is_data_shard
from anyshard.parallel.data.sharding.placing import shard_parameters

__all__ = ["ShardedParameters", "is_data_shard", "is_sharded", "shard_parameters"]
