"""Tensor parallelism: every rank has the whole batch, and a part of each large weight."""

from anyshard.parallel.tensor.calls import Calls
from anyshard.parallel.tensor.gradients import sum_gradients
from anyshard.parallel.tensor.guards import LayerGuard, RegionGuard, is_harmless_hook, refuse_optimizers_of
from anyshard.parallel.tensor.layers import ColumnForward, EmbeddingForward, RowForward, SplitForward, is_split
from anyshard.parallel.tensor.mappings import gather_from_region
from anyshard.parallel.tensor.region import Region
from anyshard.parallel.tensor.split import Padded, Split

__all__ = [
    "Calls",
    "ColumnForward",
    "EmbeddingForward",
    "LayerGuard",
    "Padded",
    "Region",
    "RegionGuard",
    "RowForward",
    "Split",
    "SplitForward",
    "gather_from_region",
    "is_harmless_hook",
    "is_split",
    "refuse_optimizers_of",
    "sum_gradients",
]
