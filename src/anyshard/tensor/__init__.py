"""The sharded tensor: the subclass, its dispatch, and moving data between layouts."""

from anyshard.tensor import dcp_hooks, dispatch, flattening  # these complete the subclass
from anyshard.tensor.compiling import Output, check_in_graph, in_graph, run_or_record
from anyshard.tensor.creation import distribute, replicate, sharded_like, wrap_local
from anyshard.tensor.drawing import draw_mask
from anyshard.tensor.dtensor import from_dtensor
from anyshard.tensor.nesting import map_tensors, tensors_in
from anyshard.tensor.patches import refuse_optimizers_of
from anyshard.tensor.planning import register_rule
from anyshard.tensor.redistribution import redistribute_local, scatter
from anyshard.tensor.rules import take, take_box
from anyshard.tensor.strictness import implicit_replication, strict
from anyshard.tensor.subclass import (
    FromLocal,
    ShardedTensor,
    get_local,
    get_memory,
    get_spec,
    gives_local_part,
    local_part_of,
)
from anyshard.tensor.tensor_spec import Spec, fixed, spec_of
