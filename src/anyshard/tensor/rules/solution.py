"""The layouts that the solver chose for a call, and what they give one rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from anyshard.layout import Indices, Layout, ResolvedShard, Runs, Shape, local_indices, local_shape
from anyshard.tensor.rules.call import Call, Slot
from anyshard.tensor.rules.selecting import as_indices


class Peers(Protocol):
    """The ranks along one mesh axis. Counts are in elements, and results are flat."""

    rank: int
    size: int

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> None: ...
    def all_gather(self, tensor: Tensor, counts: Sequence[int]) -> Tensor: ...
    def all_to_all(self, tensor: Tensor, sent: Sequence[int], received: Sequence[int]) -> Tensor: ...


class Solution(NamedTuple):
    """The layout that each input must have for the kernel to run, and the layouts of its outputs."""

    inputs: dict[Slot, Layout]
    outputs: list[Layout]
    # The mesh axis of each `Strategy.exchange` that was chosen.
    exchanges: dict[Any, int]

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
    peers: Sequence[Peers]  # along each mesh axis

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

    def runs(self, slot: Slot, axis: int) -> Runs:
        """How a mesh axis shards an argument."""
        shard = self.solution.inputs[slot][axis]
        assert isinstance(shard, ResolvedShard)
        return shard.runs

    def all_reduce(self, tensor: Tensor, slot: Slot, dim: int, op: str = "sum") -> None:
        """Reduces `tensor` in place over the ranks among which that dim is sharded."""
        for peers, placement in zip(self.peers, self.solution.inputs[slot]):
            if isinstance(placement, ResolvedShard) and placement.dim == dim:
                peers.all_reduce(tensor, op)
