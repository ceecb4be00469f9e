"""Tensor parallelism: every rank has the whole batch, and a part of each large weight."""

from anyshard.parallel.tensor.agreement import require_alike, require_same_inputs
from anyshard.parallel.tensor.dropout import has_dropout, share_dropout
from anyshard.parallel.tensor.gradients import sum_gradients
from anyshard.parallel.tensor.guards import LayerGuard
from anyshard.parallel.tensor.layers import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from anyshard.parallel.tensor.mappings import gather_from_region
from anyshard.parallel.tensor.region import Region
from anyshard.parallel.tensor.split import Padded, Split

__all__ = [
    "ColumnParallelLinear",
    "LayerGuard",
    "Padded",
    "Region",
    "RowParallelLinear",
    "Split",
    "VocabParallelEmbedding",
    "gather_from_region",
    "has_dropout",
    "require_alike",
    "require_same_inputs",
    "share_dropout",
    "sum_gradients",
]
