"""How each op may be sharded, and the solver that picks a way. Only kernels communicate, through `Peers`."""

from anyshard.tensor.rules import ops  # registers the rules
from anyshard.tensor.rules.arithmetic import flat_indices, widened
from anyshard.tensor.rules.call import (
    Arguments,
    Call,
    Operand,
    Slot,
    dense_strides,
    is_expanded,
    memory_order,
    replaced,
    slots,
)
from anyshard.tensor.rules.local_kernel import LocalKernel, identity, is_placeholder
from anyshard.tensor.rules.registry import add_user_rule, has_user_rule, is_elementwise, sharding_function_of
from anyshard.tensor.rules.selecting import as_indices, piece_starts, put, put_box, starts_and_owners, take, take_box
from anyshard.tensor.rules.sharding import Decomposition, Remap, Sharding
from anyshard.tensor.rules.solver import solve
