"""Runs one rank's part of a solved call."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.layout import Partial, ResolvedShard, Shape, local_shape
from anyshard.tensor.rules.call import Arguments, Call, Slot, name_of, replaced, slots
from anyshard.tensor.rules.sharding import KEEP_WHOLE, RANK_PRIVATE, Label, Remap, Rule, Sharding
from anyshard.tensor.rules.solution import LocalShards, Peers, Solution


def identity(op: str, dtype: torch.dtype) -> bool | int | float:
    """The value that leaves a reduction unchanged."""
    # False and True serve as 0 and 1 in every dtype.
    if op == "sum":
        return False
    if op == "prod":
        return True
    if dtype.is_complex:
        raise RuntimeError(f"complex numbers have no order, and so no {op}")
    if dtype is torch.bool:
        return op == "min"
    if dtype.is_floating_point:
        return float("inf" if op == "min" else "-inf")
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


class LocalKernel:
    """Runs an op on one rank's local tensors.

    A `Rule`'s kernel never sees an empty shard. It gets a stand-in of one index, and its result is dropped,
    so that any error about the other arguments is raised here as it is on the other ranks.
    """

    def __init__(self, call: Call, sharding: Sharding, solution: Solution, peers: Sequence[Peers]) -> None:
        self.call = call
        self.sharding = sharding
        self.solution = solution
        self.coordinate = tuple(each.rank for each in peers)
        self.sharded_slots = [slot for slot, layout in solution.inputs.items() if ResolvedShard in map(type, layout)]
        # Whether the kernel may raise on some ranks and not on others.
        self.may_fail_alone = any(name_of(slot) in sharding.may_raise_on for slot in self.sharded_slots)

        self._stand_ins: dict[Slot, Shape] = {}
        self._empty_labels: set[Label] = set()
        if isinstance(sharding, Rule):
            self._plan_stand_ins(sharding)
        self._shards = LocalShards(call, solution, self.coordinate, self._stand_ins, peers)
        self._local = sharding.local
        self._skips_kernel = isinstance(sharding, Remap) and call.signature.returns_view and self._has_empty_view()
        self._local_arguments: Arguments = {}
        if sharding.arguments and self.sharded_slots and not self._skips_kernel:
            self._local_arguments = sharding.arguments(self._shards)
        # Whether `compute` does no more than call the op.
        self.is_plain = not (self._stand_ins or self._local or self._local_arguments or self._skips_kernel)

    def _plan_stand_ins(self, rule: Rule) -> None:
        for slot in self.sharded_slots:
            global_shape = self.call.operands[slot].shape
            shape = list(local_shape(self.solution.inputs[slot], global_shape, self.coordinate))
            for dim, size in enumerate(shape):
                if size == 0 and global_shape[dim] > 0:
                    label, factor = rule.label_at(rule.inputs.get(slot, ()), dim)
                    if label is KEEP_WHOLE:  # sharded by a further strategy, which needs no stand-in
                        continue
                    shape[dim] = factor
                    self._empty_labels.add(label)
                    self._stand_ins[slot] = tuple(shape)

    def _has_empty_view(self) -> bool:
        if not self.sharded_slots:
            return False
        result = self.call.on_meta
        return isinstance(result, Tensor) and 0 in self._shards.output_shape(result.shape)

    def compute(self, arguments: Arguments) -> Any:
        """Returns the local result. The tensors in `arguments` are local ones, laid out as the solution says."""
        if self._skips_kernel:
            on_meta = self.call.on_meta
            first = next(iter(arguments.values()))
            return first.new_empty(self._shards.output_shape(on_meta.shape), dtype=on_meta.dtype)
        arguments = arguments | self._local_arguments
        rule = self.sharding
        if not (isinstance(rule, Rule) and self._stand_ins):
            return self._run(arguments)
        tensors = dict(slots(arguments, self.call.signature.tensors, Tensor))
        stand_ins = {
            slot: tensors[slot].new_full(shape, rule.stand_in_value) for slot, shape in self._stand_ins.items()
        }
        result = self._run(replaced(arguments, stand_ins))
        if isinstance(result, (tuple, list)):
            return [self._without_stand_ins(rule, each, index) for index, each in enumerate(result)]
        return self._without_stand_ins(rule, result, 0)

    def _run(self, arguments: Arguments) -> Any:
        return self._local(self._shards, arguments) if self._local else self.call.op(**arguments)

    def _without_stand_ins(self, rule: Rule, result: Any, index: int) -> Any:
        """Removes what the stand-ins contributed to one output."""
        labels = rule.outputs[min(index, len(rule.outputs) - 1)]
        if labels is RANK_PRIVATE or not isinstance(result, Tensor) or is_placeholder(result):
            return result
        empty_dims = [dim for dim in range(result.ndim) if rule.label_at(labels, dim)[0] in self._empty_labels]
        for dim in empty_dims:
            result = result.narrow(dim, 0, 0)
        # An empty label that the output lacks was reduced, so this rank has nothing to contribute.
        if not rule.added_once and len(empty_dims) < len(self._empty_labels):
            partial = next(placement for placement in self.solution.output(index) if isinstance(placement, Partial))
            result = torch.full_like(result, identity(partial.reduce_op, result.dtype))
        return result


def is_placeholder(result: Tensor) -> bool:
    """Whether this is the empty tensor that kernels return for an output that was not asked for."""
    return result.shape == (0,)
