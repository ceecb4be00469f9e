"""The sharded tensor: the subclass, its dispatch, and moving data between layouts."""

from anyshard.tensor import dispatch  # noqa: F401  (connects the subclass to the rules)
from anyshard.tensor.creation import distribute, from_dtensor, sharded_like
from anyshard.tensor.planning import register_rule, strict
from anyshard.tensor.subclass import ShardedTensor

__all__ = ["ShardedTensor", "distribute", "from_dtensor", "register_rule", "sharded_like", "strict"]
