"""Who holds which indices. Nothing here touches a tensor or communicates."""

from anyshard.layout.placements import (
    REDUCTIONS,
    REPLICATE,
    Axis,
    Cut,
    Layout,
    Partial,
    Placement,
    Replicate,
    Shape,
    Shard,
    as_placements,
    cuts_of,
    from_local_shapes,
    held,
    local_shape,
    resolve,
    seen_from,
)
from anyshard.layout.runs import Ranges, Runs, apportion, intersect, pieces, positions, total

__all__ = [
    "REDUCTIONS", "REPLICATE", "Axis", "Cut", "Layout", "Partial", "Placement", "Ranges", "Replicate", "Runs",
    "Shape", "Shard", "apportion", "as_placements", "cuts_of", "from_local_shapes", "held", "intersect",
    "local_shape", "pieces", "positions", "resolve", "seen_from", "total",
]  # fmt: skip
