"""The sharded tensor: the subclass, its dispatch, and moving data between layouts."""

from anyshard.tensor import dispatch  # noqa: F401  (connects the subclass to the rules)
from anyshard.tensor.creation import distribute, sharded_like, wrap_local
from anyshard.tensor.dtensor import from_dtensor
from anyshard.tensor.nesting import tensors_in
from anyshard.tensor.planning import register_rule, strict
from anyshard.tensor.redistribution import redistribute_local, take, take_box
from anyshard.tensor.subclass import ShardedTensor, get_local, get_memory, get_spec, gives_local_part, redistributed

__all__ = [
    "ShardedTensor",
    "distribute",
    "from_dtensor",
    "get_local",
    "get_memory",
    "get_spec",
    "gives_local_part",
    "redistribute_local",
    "redistributed",
    "register_rule",
    "sharded_like",
    "strict",
    "take",
    "take_box",
    "tensors_in",
    "wrap_local",
]
