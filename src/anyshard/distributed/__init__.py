"""Starting ranks, and collectives whose pieces may be uneven or empty."""

from anyshard.distributed.agreement import (
    COMPUTED_TOLERANCE,
    Summary,
    require_alike,
    require_alike_along,
    require_alike_later,
)
from anyshard.distributed.context import MeshContext, SingleProcess, all_reduce, context_of, single_axis_context
from anyshard.distributed.group import Group
from anyshard.distributed.launch import launch
from anyshard.distributed.startup import init, spare_world_context, subcontext, world_context
from anyshard.distributed.tracing import on_behalf_of, trace
from anyshard.distributed.transport import Routes

__all__ = [
    "COMPUTED_TOLERANCE",
    "Group",
    "MeshContext",
    "Routes",
    "SingleProcess",
    "Summary",
    "all_reduce",
    "context_of",
    "init",
    "launch",
    "on_behalf_of",
    "require_alike",
    "require_alike_along",
    "require_alike_later",
    "single_axis_context",
    "spare_world_context",
    "subcontext",
    "trace",
    "world_context",
]
