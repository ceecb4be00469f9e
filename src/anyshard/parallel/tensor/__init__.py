"""Tensor parallelism: every rank has the whole batch, and a part of each large weight."""

from anyshard.parallel.tensor.calls import Calls
from anyshard.parallel.tensor.feature_mixing import require_unmixed_between
from anyshard.parallel.tensor.forwards import (
    ColumnForward,
    EmbeddingForward,
    GatheringForward,
    GatheringRowForward,
    RowForward,
    SplitForward,
    is_split,
)
from anyshard.parallel.tensor.gradients import is_within_region
from anyshard.parallel.tensor.guards import LayerGuard, RegionGuard, is_harmless_hook
from anyshard.parallel.tensor.half_precision import linear_from_float32, linear_to_float32, narrow_dtype
from anyshard.parallel.tensor.low_rank import LowRankTerm, sees_own_features, split_low_rank_terms
from anyshard.parallel.tensor.mappings import copy_to_region, gather_from_region, reduce_from_region
from anyshard.parallel.tensor.parts import OwnFeatures, StatePlaceholder, defer_state_dict_errors, install_kernel
from anyshard.parallel.tensor.region import Region
from anyshard.parallel.tensor.region_dropout import InnerSplits
from anyshard.parallel.tensor.replicated import scatter_output, slice_parameters, sum_gradients
from anyshard.parallel.tensor.split import Padded, Split
