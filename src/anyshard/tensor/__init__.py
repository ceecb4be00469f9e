"""The sharded tensor: the subclass, its dispatch, and moving data between layouts."""

from anyshard.rules import take, take_box
from anyshard.tensor import dispatch  # noqa: F401  (connects the subclass to the rules)
from anyshard.tensor.creation import distribute, sharded_like, wrap_local
from anyshard.tensor.dtensor import from_dtensor
from anyshard.tensor.nesting import map_tensors, tensors_in
from anyshard.tensor.planning import register_rule, strict
from anyshard.tensor.redistribution import redistribute_local, scatter
from anyshard.tensor.spec import Spec, spec_of
from anyshard.tensor.subclass import (
    FromLocal,
    ShardedTensor,
    get_local,
    get_memory,
    get_spec,
    gives_local_part,
    redistributed,
)

__all__ = [
    "FromLocal",
    "ShardedTensor",
    "Spec",
    "distribute",
    "from_dtensor",
    "get_local",
    "get_memory",
    "get_spec",
    "gives_local_part",
    "map_tensors",
    "redistribute_local",
    "redistributed",
    "register_rule",
    "scatter",
    "sharded_like",
    "spec_of",
    "strict",
    "take",
    "take_box",
    "tensors_in",
    "wrap_local",
]
