"""Who holds which indices. Nothing here touches a tensor or communicates."""

from anyshard.layout.indices import Indices, Selection, Stripes, everything, shape_of
from anyshard.layout.placements import (
    REDUCTIONS,
    REPLICATE,
    Layout,
    Partial,
    Placement,
    Replicate,
    ResolvedPlacement,
    ResolvedShard,
    Shape,
    Shard,
    as_placements,
    from_local_shapes,
    gradient_layout,
    local_indices,
    local_shape,
    resolve,
    runs_along,
    seen_from,
    without_partial,
)
from anyshard.layout.ranges import Box, Ranges, intersect, total, whole
from anyshard.layout.runs import Runs, flat_positions, positions_in
from anyshard.layout.shares import apportion, apportion_in_units, check_shares
