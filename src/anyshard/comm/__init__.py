"""Starting ranks, and collectives whose pieces may be uneven or empty."""

from anyshard.comm.group import Group
from anyshard.comm.launch import launch
from anyshard.comm.ranks import Alone, Ranks, all_reduce, one_axis, ranks_of
from anyshard.comm.startup import everyone, init
from anyshard.comm.tracing import on_behalf_of, trace

__all__ = [
    "Alone",
    "Group",
    "Ranks",
    "all_reduce",
    "everyone",
    "init",
    "launch",
    "on_behalf_of",
    "one_axis",
    "ranks_of",
    "trace",
]
