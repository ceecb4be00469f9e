"""Data parallelism: every rank runs the whole model, on a part of the batch."""

from anyshard.parallel.data.backward_pass import run_backward
from anyshard.parallel.data.data_parallel import DataParallel, replica_of
from anyshard.parallel.data.evaluating import loss_of_all_ranks, read_loss, recording_terms
from anyshard.parallel.data.forward_pass import running_batch_context
from anyshard.parallel.data.gathered_rows import all_gather, gather_rows
from anyshard.parallel.data.interop import count_labels
from anyshard.parallel.data.loaders import lockstep
from anyshard.parallel.data.requests import serve_others
from anyshard.parallel.data.shard_sampler import ShardSampler
from anyshard.parallel.data.sharding import is_data_shard, is_sharded, shard_parameters
