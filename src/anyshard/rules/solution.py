"""The layouts that the solver chose for a call, and what they give one rank."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.layout import Indices, Layout, ResolvedShard, Shape, local_indices, local_shape
from anyshard.rules.call import Call, Slot
from anyshard.rules.selecting import as_indices


class Solution(NamedTuple):
    """The layout that each input must have for the kernel to run, and the layouts of its outputs."""

    inputs: dict[Slot, Layout]
    outputs: list[Layout]

    def output(self, index: int) -> Layout:
        """The layout of one output. The last layout stands for any further outputs."""
        return self.outputs[min(index, len(self.outputs) - 1)]


@dataclass(frozen=True)
class LocalShards:
    """Tells a rule's `local` and `arguments` functions which part of each argument this rank holds."""

    call: Call
    solution: Solution
    coordinate: Shape
    # The shapes of the tensors that the kernel gets in place of empty shards.
    stand_ins: dict[Slot, Shape]
    # Sums a tensor in place over the ranks along one mesh axis.
    sum_over_axis: Callable[[Tensor, int], None]

    def is_sharded(self, slot: Slot, dims: Sequence[int]) -> bool:
        return any(isinstance(each, ResolvedShard) and each.dim in dims for each in self.solution.inputs[slot])

    def shape(self, slot: Slot) -> Shape:
        """The shape that the kernel gets for this argument."""
        if slot in self.stand_ins:
            return self.stand_ins[slot]
        return local_shape(self.solution.inputs[slot], self.call.operands[slot].shape, self.coordinate)

    def output_shape(self, global_shape: Sequence[int], index: int = 0) -> Shape:
        """The shape of this rank's part of an output."""
        return local_shape(self.solution.output(index), tuple(global_shape), self.coordinate)

    def held(self, slot: Slot, dim: int) -> Indices:
        """This rank's indices along a dim of an argument."""
        return local_indices(self.solution.inputs[slot], dim, self.call.operands[slot].shape[dim], self.coordinate)

    def count_before(self, slot: Slot, dim: int, index: int) -> int:
        """How many of this rank's indices along the dim are below `index`."""
        return self.held(slot, dim).count_below(index)

    def indices(self, slot: Slot, dim: int, device: torch.device) -> Tensor:
        """The global index of each local position. A stand-in's is -1."""
        held = self.held(slot, dim)
        return as_indices(held, device) if held.total else torch.full([self.shape(slot)[dim]], -1, device=device)

    def add_up(self, tensor: Tensor, slot: Slot, dim: int) -> None:
        """Sums `tensor` in place over the ranks among which that dim is sharded."""
        for axis, placement in enumerate(self.solution.inputs[slot]):
            if isinstance(placement, ResolvedShard) and placement.dim == dim:
                self.sum_over_axis(tensor, axis)
