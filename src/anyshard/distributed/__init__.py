"""Starting ranks, and collectives whose pieces may be uneven or empty."""

from anyshard.distributed.agreement import (
    COMPUTED_TOLERANCE,
    Summary,
    require_alike,
    require_alike_along,
    require_alike_later,
)
from anyshard.distributed.collectives import Routes
from anyshard.distributed.context import MeshContext, all_reduce, context_of, single_axis_context
from anyshard.distributed.group import Group
from anyshard.distributed.joining import init, spare_world_context, subcontext, world_context
from anyshard.distributed.launch import launch
from anyshard.distributed.tracing import on_behalf_of, trace
from anyshard.transport.groups import SingleProcess
