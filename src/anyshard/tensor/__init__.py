"""The sharded tensor: the subclass, its dispatch, and moving data between layouts."""

from anyshard.tensor import dispatch  # noqa: F401  (connects the subclass to the rules)
from anyshard.tensor.creation import assemble, distribute, sharded_like
from anyshard.tensor.dtensor import from_dtensor
from anyshard.tensor.moving import move, take, take_box
from anyshard.tensor.nesting import tensors_in
from anyshard.tensor.planning import register_rule, strict
from anyshard.tensor.subclass import ShardedTensor

__all__ = [
    "ShardedTensor",
    "assemble",
    "distribute",
    "from_dtensor",
    "move",
    "register_rule",
    "sharded_like",
    "strict",
    "take",
    "take_box",
    "tensors_in",
]
