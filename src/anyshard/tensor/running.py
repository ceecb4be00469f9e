"""Carries out a solved call: moves the inputs, runs the kernel, and wraps the results."""

from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor

from anyshard.comm import MeshContext
from anyshard.comm.randomness import default_generator, draw_seed, reseeded
from anyshard.layout import Layout, ResolvedShard, Shape
from anyshard.rules import (
    Arguments,
    Call,
    LocalKernel,
    Remap,
    Sharding,
    Slot,
    dense_strides,
    is_placeholder,
    replaced,
    slots,
    solve,
)
from anyshard.tensor.memory import Memory, Mirror, Unwrapped
from anyshard.tensor.spec import Spec, in_order, replicated, spec_of
from anyshard.tensor.subclass import owned, unwrap, wrap


class OpPlan:
    def __init__(self, call: Call, sharding: Sharding, context: MeshContext) -> None:
        self.call, self.context, self._order = call, context, sharding.order
        self._is_view = call.signature.returns_view
        self._geometry = call.on_meta if self._is_view else None  # raises for a bad view, before any data moves
        if call.name not in ("fill", "zero") and any(call.operands[slot].is_expanded for slot in call.written):
            raise RuntimeError(f"{call.op} cannot write to an expanded tensor, whose elements share memory: clone it")
        self._solution = solve(call, sharding, context.shape)
        self._kernel = LocalKernel(call, sharding, self._solution, context.coordinate, self._add_up)
        self._returns_first = call.signature.positional[0] in call.written
        self._copies = isinstance(sharding, Remap) and sharding.needs_dense_copy
        operands: dict[Slot, Any] = call.operands
        self._like: Spec = next(iter(operands.values()))
        self._moves: dict[Slot, Spec] = {
            slot: operands[slot].laid_out(layout)
            for slot, layout in self._solution.inputs.items()
            if layout != operands[slot].layout or self._copies
        }
        self._is_random = _draws(call)
        self._guarded = self._is_random or self._kernel.may_fail_alone
        self._specs: dict[int, tuple[Shape, Spec]] = {}
        # Then the op can be called on the local tensors as it was on the sharded ones.
        self.is_direct = self._kernel.is_plain and not (self._moves or self._guarded)
        self.is_functional = not (self._is_view or call.written)
        self.writes_only_first = call.written in ([], ["self"])

    def _add_up(self, tensor: Tensor, axis: int) -> None:
        self.context.groups[axis].all_reduce(tensor)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.call
        given = dict(zip(call.signature.positional, args)) | kwargs
        inputs = {slot: unwrap(x, self._like) for slot, x in slots(given, call.signature.tensors, Tensor)}
        for written in call.written:
            # Whether a kernel objects to an input that overlaps its output depends on the shard's shape.
            for slot, x in inputs.items():
                if x.memory is inputs[written].memory and slot not in call.written:
                    inputs[slot] = x._replace(local=x.local.clone(), memory=Memory())
        for slot, spec in self._moves.items():
            inputs[slot] = self._moved(slot, inputs[slot], spec)
        result = self._compute(replaced(given, {slot: x.local for slot, x in inputs.items()}))
        for slot in call.written:
            inputs[slot].memory.written()
        return self.finish(result, args, next(iter(inputs.values())).memory)

    def _moved(self, slot: Slot, base: Unwrapped, spec: Spec) -> Unwrapped:
        local = base.redistributed(spec)
        if not self._is_view and slot not in self.call.written:
            return Unwrapped(local, spec, base.memory)
        local = in_order(owned(local, base.local), None if self._copies else base.spec.order)
        return Unwrapped(local, spec, Mirror(base, local, spec))

    def _compute(self, arguments: Arguments) -> Any:
        if not self._guarded:
            return self._kernel.compute(arguments)
        with ExitStack() as stack:
            if self._is_random:
                stack.enter_context(self._seeded(arguments))
            if self._kernel.may_fail_alone:
                stack.enter_context(self.context.shared_errors())
            return self._kernel.compute(arguments)

    def _seeded(self, arguments: Arguments) -> AbstractContextManager[None]:
        """Replicas draw the same numbers and shards different ones. Every generator advances by one draw."""
        device = next(slots(arguments, self.call.signature.tensors, Tensor))[1].device
        generator = arguments.get("generator") or default_generator(torch.device(arguments.get("device") or device))
        self.context.broadcast(seed := draw_seed(generator).to(self.context.device))
        shard = 0
        for axis, size, rank in zip(self._solution.output(0), self.context.shape, self.context.coordinate):
            shard = shard * size + (rank if isinstance(axis, ResolvedShard) else 0)
        return reseeded(generator, int(seed) + shard)

    def finish(self, result: Any, args: tuple[Any, ...], memory: Memory | None) -> Any:
        """The op's return value. `memory` is that of the first tensor, which a view shares."""
        if self._is_view:
            # A view of a normal tensor is a normal tensor, even under inference_mode.
            if torch.is_inference_mode_enabled() and not args[0].is_inference():
                with torch.inference_mode(False):
                    return self._views(result, memory)
            return self._views(result, memory)
        if isinstance(result, (tuple, list)):
            return type(result)([self.output(each, index) for index, each in enumerate(result)])
        return args[0] if self._returns_first and result is not None else self.output(result)

    def _views(self, result: Any, memory: Memory | None) -> Any:
        if isinstance(result, Tensor):
            return wrap(result, self._view_spec(self._geometry, 0), memory)
        return [wrap(each, self._view_spec(self._geometry[i], i), memory) for i, each in enumerate(result)]  # type: ignore[index]

    def _view_spec(self, meta: Any, index: int) -> Spec:
        if (known := self._specs.get(index)) is None:
            shape, layout = tuple(meta.shape), self._solution.output(index)
            spec = spec_of(self.context, shape, meta.dtype, layout, meta.stride(), meta.storage_offset())
            known = self._specs[index] = shape, spec
        return known[1]

    def output(self, local: Any, index: int = 0) -> Any:
        if not isinstance(local, Tensor) or local.layout is not torch.strided:
            return local
        known = self._specs.get(index)
        if known is None or local.shape != known[0] or local.dtype is not known[1].dtype:
            known = self._specs[index] = (tuple(local.shape), self._spec_for(local, self._solution.output(index)))
        if known[1].dtype.is_complex:
            local = local.resolve_conj()
        return wrap(in_order(local, self._order), known[1])

    def _spec_for(self, local: Tensor, layout: Layout) -> Spec:
        cuts = {axis.dim: axis.runs.size for axis in layout if isinstance(axis, ResolvedShard)}
        shape = tuple(cuts.get(dim, size) for dim, size in enumerate(local.shape))
        if max(cuts, default=-1) < local.ndim:
            spec = spec_of(self.context, shape, local.dtype, layout, dense_strides(shape, self._order))
            if spec.local_shape == local.shape:
                return spec
        if is_placeholder(local):
            return spec_of(self.context, (0,), local.dtype, replicated(self.context))
        raise RuntimeError(f"the rule for {self.call.op} does not fit its result of shape {tuple(local.shape)}")


def _draws(call: Call) -> bool:
    is_off = call.get("dropout_p") == 0 or call.get("train") is False or call.get("training") is False
    return torch.Tag.nondeterministic_seeded in call.op.tags and not is_off
