"""Carries out a solved call: moves the inputs, runs the kernel, and wraps the results."""

from itertools import compress
from typing import Any, cast

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.distributed import MeshContext, on_behalf_of
from anyshard.layout import Layout, ResolvedShard, Shape, local_shape
from anyshard.tensor.compiling import Output, opaque, refusal
from anyshard.tensor.drawing import draw
from anyshard.tensor.memory import CopyMirror, Memory, Unwrapped, owned
from anyshard.tensor.rules import (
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
from anyshard.tensor.subclass import unwrap, wrap
from anyshard.tensor.tensor_spec import Spec, fixed, in_order, replicated, spec_of


class OpPlan:
    """A solved call, which runs any arguments that have the same specs."""

    def __init__(self, call: Call, sharding: Sharding, context: MeshContext) -> None:
        self.call = call
        self.context = context
        self._order = sharding.order
        self._is_view = call.signature.returns_view
        # The global result of a view, with no data. Making it raises for a bad view, before any data moves.
        self._meta_result: Any = call.on_meta if self._is_view else None
        if call.name not in ("fill", "zero") and any(call.operands[slot].is_expanded for slot in call.written):
            raise RuntimeError(f"{call.op} cannot write to an expanded tensor, whose elements share memory: clone it")
        self._solution = solve(call, sharding, context.shape)
        self._kernel = LocalKernel(call, sharding, self._solution, context.groups)
        self._returns_first = call.signature.positional[0] in call.written
        self._needs_dense_copy = isinstance(sharding, Remap) and sharding.needs_dense_copy
        specs = cast("dict[Slot, Spec]", call.operands)
        self._first_spec = next(iter(specs.values()))
        self._is_of_model = all(spec.is_of_model for spec in specs.values())
        # The inputs that must be redistributed or copied, each with the spec that the kernel needs.
        self._moves: dict[Slot, Spec] = {
            slot: specs[slot].laid_out(layout)
            for slot, layout in self._solution.inputs.items()
            if layout != specs[slot].layout or self._needs_dense_copy
        }
        self._is_random = _draws_random_numbers(call)
        self._needs_coordination = self._is_random or self._kernel.may_fail_alone
        reads_or_sends = self._solution.exchanges or (self._kernel.sharded_slots and not sharding.is_traceable)
        self._is_opaque = bool(self._needs_coordination or reads_or_sends)
        # By position: an output's shape as last seen, and the spec that was worked out for it.
        self._output_specs: dict[int, tuple[Shape, Spec]] = {}
        # Whether the op can be called on the local tensors just as it was on the sharded ones.
        self.is_direct = self._kernel.is_plain and not (self._moves or self._needs_coordination)
        self.is_functional = not (self._is_view or call.written)
        # Whether the op writes to nothing, or to `self` alone.
        self.writes_only_first = call.written in ([], ["self"])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.call
        given = dict(zip(call.signature.positional, args)) | kwargs
        inputs = {slot: unwrap(x, self._first_spec) for slot, x in slots(given, call.signature.tensors, Tensor)}
        for written in call.written:
            if inputs[written].memory.origin.has_hidden_views:
                _refuse_if_differentiated(call, given)
            # Whether a kernel objects to an input that overlaps its output depends on the shard's shape.
            for slot, x in inputs.items():
                if x.memory is inputs[written].memory and slot not in call.written:
                    inputs[slot] = x._replace(local=x.local.clone(), memory=Memory())
        for slot, spec in self._moves.items():
            inputs[slot] = self._moved(slot, inputs[slot], spec)
        is_opaque = self._is_opaque and any(_torch.is_traced(x.local) for x in inputs.values())
        run = self._trace if is_opaque else self._compute
        result = run(replaced(given, {slot: x.local for slot, x in inputs.items()}))
        for slot in call.written:
            inputs[slot].memory.written()
        return self.finish(result, args, next(iter(inputs.values())).memory)

    def _moved(self, slot: Slot, base: Unwrapped, spec: Spec) -> Unwrapped:
        """Redistributes an input. If the op views it or writes to it, the copy becomes a mirror of the original."""
        local = base.redistributed(spec)
        if not self._is_view and slot not in self.call.written:
            return Unwrapped(local, spec, base.memory)
        local = in_order(owned(local, base.local), None if self._needs_dense_copy else base.spec.order)
        return Unwrapped(local, spec, CopyMirror(base, local, spec))

    def _trace(self, arguments: Arguments) -> Any:
        """Records the kernel as one opaque op, whose results are the op's own and then the tensors that it wrote to."""
        call = self.call
        tensors = dict(slots(arguments, call.signature.tensors, Tensor))
        names, constants = list(tensors), replaced(arguments, dict.fromkeys(tensors))
        if torch.Tag.dynamic_output_shape in call.op.tags and call.name != "index":
            raise refusal(f"{call.op} on a ShardedTensor, as the result's shape depends on the values")
        with _torch.without_dispatch_modes():
            on_meta = [] if self._returns_first else _listed(call.on_meta)
        outputs = [
            Output(local_shape(self._solution.output(index), tuple(x.shape), self.context.coordinate), x.dtype)
            for index, x in enumerate(on_meta)
            if x is not None
        ]
        is_present = [x is not None for x in on_meta]

        def step(inputs: list[Tensor]) -> list[Tensor]:
            given = {slot: x.clone() if slot in call.written else x for slot, x in zip(names, inputs)}
            with on_behalf_of(call.op):
                results = _listed(self._compute(replaced(constants, given)))
            return [*compress(results, is_present), *(given[slot] for slot in call.written)]

        written = [tensors[slot] for slot in call.written]
        results = iter(
            opaque(step, list(tensors.values()), outputs + [Output(fixed(x.shape), x.dtype) for x in written])
        )
        own = [next(results) if present else None for present in is_present]
        for destination, values in zip(written, results):
            destination.copy_(values)
        if self._returns_first:
            return written[0]
        return own[0] if isinstance(call.on_meta, Tensor) else tuple(own)

    def _compute(self, arguments: Arguments) -> Any:
        if self._is_random:
            return draw(self._kernel, arguments, self.context)
        if self._kernel.may_fail_alone:
            with self.context.shared_errors():
                return self._kernel.compute(arguments)
        return self._kernel.compute(arguments)

    def finish(self, result: Any, args: tuple[Any, ...], memory: Memory | None) -> Any:
        """Turns the kernel's result into the op's. `memory` is that of the first tensor, which a view shares."""
        if self._is_view:
            # A view of a normal tensor is a normal tensor, even under inference_mode.
            if torch.is_inference_mode_enabled() and not args[0].is_inference():
                with torch.inference_mode(False):
                    return self._wrap_views(result, memory)
            return self._wrap_views(result, memory)
        if isinstance(result, (tuple, list)):
            return type(result)([self.output(each, index) for index, each in enumerate(result)])
        if self._returns_first and result is not None:
            return args[0]
        return self.output(result)

    def _wrap_views(self, result: Any, memory: Memory | None) -> Any:
        if isinstance(result, Tensor):
            return wrap(result, self._view_spec(self._meta_result, 0), memory)
        return [wrap(each, self._view_spec(self._meta_result[i], i), memory) for i, each in enumerate(result)]

    def _view_spec(self, meta: Tensor, index: int) -> Spec:
        known = self._output_specs.get(index)
        if known is not None:
            return known[1]
        shape = tuple(meta.shape)
        layout = self._solution.output(index)
        spec = spec_of(self.context, shape, meta.dtype, layout, meta.stride(), meta.storage_offset(), self._is_of_model)  # type: ignore[arg-type]
        self._output_specs[index] = (shape, spec)
        return spec

    def output(self, local: Any, index: int = 0) -> Any:
        """Wraps one output that is not a view. Anything but a dense tensor is returned as it is."""
        if not isinstance(local, Tensor) or local.layout is not torch.strided:
            return local
        known = self._output_specs.get(index)
        if known is not None and local.shape == known[0] and local.dtype is known[1].dtype:
            spec = known[1]
        else:
            spec = self._spec_for(local, self._solution.output(index))
            self._output_specs[index] = (tuple(local.shape), spec)
        if spec.dtype.is_complex:
            local = local.resolve_conj()
        return wrap(in_order(local, self._order), spec)

    def _spec_for(self, local: Tensor, layout: Layout) -> Spec:
        """The spec of an output: its sharded dims get their sizes from the layout, and the others from `local`."""
        sharded_sizes = {
            placement.dim: placement.runs.size for placement in layout if isinstance(placement, ResolvedShard)
        }
        shape = tuple(sharded_sizes.get(dim, size) for dim, size in enumerate(local.shape))
        if max(sharded_sizes, default=-1) < local.ndim:
            spec = spec_of(
                self.context, shape, local.dtype, layout, dense_strides(shape, self._order), 0, self._is_of_model
            )
            if spec.local_shape == local.shape:
                return spec
        if is_placeholder(local):
            return spec_of(self.context, (0,), local.dtype, replicated(self.context))
        raise RuntimeError(f"the rule for {self.call.op} does not fit its result of shape {tuple(local.shape)}")


def _listed(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def _draws_random_numbers(call: Call) -> bool:
    is_off = call.get("dropout_p") == 0 or call.get("train") is False or call.get("training") is False
    return torch.Tag.nondeterministic_seeded in call.op.tags and not is_off


def _refuse_if_differentiated(call: Call, given: Arguments) -> None:
    """Autograd would record a write for the written tensor alone, and give its hidden views wrong gradients."""
    if torch.is_grad_enabled() and any(x.requires_grad for _, x in slots(given, call.signature.tensors, Tensor)):
        raise RuntimeError(
            f"{call.op} cannot write to this sharded tensor under autograd, as a compiled function has returned a view "
            "of its memory: return a clone from that function, or use the op that is not in place"
        )
