"""Runs one rank's part of a solved call."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyshard.layout import Partial, ResolvedShard, Shape, local_shape
from anyshard.rules.call import Arguments, Call, Slot, name_of, replaced, slots
from anyshard.rules.sharding import Remap, Rule, Sharding
from anyshard.rules.solution import LocalShards, Solution


def identity(op: str, dtype: torch.dtype) -> bool | int | float:
    """The value that leaves a reduction unchanged."""
    if op in ("sum", "prod") or dtype is torch.bool:
        return op in ("prod", "min")
    if dtype.is_floating_point:
        return float("inf" if op == "min" else "-inf")
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min


class LocalKernel:
    """Runs an op on one rank's local tensors.

    A `Rule`'s kernel never sees an empty shard. It gets a stand-in of one index, and its result is dropped,
    so that any error about the other arguments is raised here as it is on the other ranks.
    """

    def __init__(
        self,
        call: Call,
        sharding: Sharding,
        solution: Solution,
        coordinate: Shape,
        add_up: Callable[[Tensor, int], None],
    ) -> None:
        self.call, self.sharding, self.solution, self.coordinate = call, sharding, solution, coordinate
        self.cut_slots = [s for s, layout in solution.inputs.items() if any(type(a) is ResolvedShard for a in layout)]
        self.may_fail_alone = any(name_of(slot) in sharding.may_raise_on for slot in self.cut_slots)
        self._stand_ins: dict[Slot, Shape] = {}
        self._empty_labels: set[object] = set()
        if isinstance(sharding, Rule):
            self._plan_stand_ins(sharding)
        self._shards = LocalShards(call, solution, coordinate, self._stand_ins, add_up)
        self._local = sharding.local
        self._skips = isinstance(sharding, Remap) and call.signature.returns_view and self._has_empty_view()
        changes = sharding.arguments and self.cut_slots and not self._skips
        self._changes = sharding.arguments(self._shards) if sharding.arguments and changes else {}
        self.is_plain = not (self._stand_ins or self._local or self._changes or self._skips)

    def _plan_stand_ins(self, rule: Rule) -> None:
        for slot in self.cut_slots:
            whole = self.call.operands[slot].shape
            shape = list(local_shape(self.solution.inputs[slot], whole, self.coordinate))
            for dim, size in enumerate(shape):
                if size == 0 < whole[dim]:
                    label, shape[dim] = rule.label_at(rule.inputs.get(slot), dim)
                    if label is None:  # cut by a strategy that needs no stand-in
                        shape[dim] = 0
                        continue
                    self._empty_labels.add(label)
                    self._stand_ins[slot] = tuple(shape)

    def _has_empty_view(self) -> bool:
        result = self.call.on_meta if self.cut_slots else None
        return isinstance(result, Tensor) and 0 in self._shards.output_shape(result.shape)

    def compute(self, arguments: Arguments) -> Any:
        """The local result, from the arguments as given, with local tensors laid out as the solution says."""
        if self._skips:
            result = self.call.on_meta
            return next(iter(arguments.values())).new_empty(self._shards.output_shape(result.shape), dtype=result.dtype)
        arguments = arguments | self._changes
        if isinstance(rule := self.sharding, Rule) and self._stand_ins:
            tensors = dict(slots(arguments, self.call.signature.tensors, Tensor))
            stand_ins = {s: tensors[s].new_full(shape, rule.stand_in_value) for s, shape in self._stand_ins.items()}
            result = self._run(replaced(arguments, stand_ins))
            if isinstance(result, (tuple, list)):
                return [self._drop(rule, each, index) for index, each in enumerate(result)]
            return self._drop(rule, result, 0)
        return self._run(arguments)

    def _run(self, arguments: Arguments) -> Any:
        return self._local(self._shards, arguments) if self._local else self.call.op(**arguments)

    def _drop(self, rule: Rule, result: Any, index: int) -> Any:
        """Takes the stand-ins' share out of one output."""
        labels = rule.outputs[min(index, len(rule.outputs) - 1)]
        if labels is None or not isinstance(result, Tensor) or is_placeholder(result):
            return result
        empty = [dim for dim in range(result.ndim) if rule.label_at(labels, dim)[0] in self._empty_labels]
        for dim in empty:
            result = result.narrow(dim, 0, 0)
        if not rule.added_once and len(empty) < len(self._empty_labels):
            pending = next(axis for axis in self.solution.output(index) if isinstance(axis, Partial))
            result = torch.full_like(result, identity(pending.reduce_op, result.dtype))
        return result


def is_placeholder(result: Tensor) -> bool:
    """Kernels return this for an output that was not asked for."""
    return result.shape == (0,)
