"""Gives a random op on sharded tensors the numbers of one process.

The CPU's generator cannot skip ahead, and some distributions use more of it for some values than for others. So every
rank draws the whole tensor, a slab at a time, and keeps its own elements.
"""

import functools
from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.distributed.generators import default_generator, draw_seed, first_ranks_state, reseeded
from anyshard.layout import Indices, Layout, ResolvedShard, Selection, Shape, flat_positions, positions_in, shape_of
from anyshard.tensor.redistribution import redistribute_local
from anyshard.tensor.rules import Arguments, LocalKernel, slots, take
from anyshard.tensor.tensor_spec import in_order, replicated, spec_of

_SLAB_SIZE = 1 << 17
# torch draws normal numbers 16 at a time, and ends a tensor by drawing its last 16 again.
_GROUP_SIZE = 16
_BY_ROWS = ("multinomial", "_sample_dirichlet")


def draw(kernel: LocalKernel, arguments: Arguments, context: MeshContext) -> Any:
    """Runs a random op on this rank's tensors, from the first rank's generator."""
    _, first = next(slots(arguments, kernel.call.signature.tensors, Tensor))
    if first.is_meta or any(0 in x.shape for x in kernel.call.operands.values()):
        return kernel.compute(arguments)
    generator = arguments.get("generator") or default_generator(first.device)
    layout = kernel.solution.output(0)
    with first_ranks_state(generator, context) as is_exact:
        # A replica that was reduced or gathered for the op is not laid out in memory as the tensor is.
        is_strided_fill = kernel.call.written == ["self"] and not kernel.call.first.is_contiguous
        if is_exact and first.is_cpu and (kernel.sharded_slots or is_strided_fill):
            return _WholeDraw(kernel, arguments, context).run()
        if not kernel.sharded_slots:
            return kernel.compute(arguments)
        shard_number = 0
        for placement, ranks, rank in zip(layout, context.shape, context.coordinate):
            shard_number = shard_number * ranks + (rank if isinstance(placement, ResolvedShard) else 0)
        with reseeded(generator, int(draw_seed(generator)) + shard_number), context.shared_errors():
            return kernel.compute(arguments)


def draw_mask(shape: Shape, selection: Selection, probability: float) -> Tensor:
    """The selected elements of `torch.empty(shape).bernoulli_(probability)`."""
    result = torch.empty(shape_of(selection), dtype=torch.bool, device="cpu")
    is_divisible = _draws_in_order(torch.ops.aten.bernoulli_.float)
    for slab, own, part in _slabs(prod(shape), flat_positions(selection, shape), _SLAB_SIZE if is_divisible else None):
        result.view(-1)[part] = take(result.new_empty(len(slab)).bernoulli_(probability), 0, own)
    return result


def _slabs(size: int, own: Indices, slab_size: int | None) -> Iterator[tuple[range, Indices, slice]]:
    """Each slab of a flat tensor, where this rank's elements lie in it, and where they lie among all of this rank's."""
    starts = range(0, max(size - _GROUP_SIZE, 1), slab_size or size + 1)
    done = 0
    for start, stop in pairwise([*starts, size]):
        positions = positions_in(Indices.of_slice(start, stop), own)
        yield range(start, stop), positions, slice(done, done + positions.total)
        done += positions.total


@functools.cache
def _draws_in_order(op: _torch.Op) -> bool:
    """Whether two fills give the numbers of one. Some builds of torch seed another generator for each, from MKL."""
    if (
        op.overloadpacket not in (torch.ops.aten.bernoulli_, torch.ops.aten.exponential_)
        or len(_torch.signature(op).tensors) > 1
    ):
        return True

    def fill(sizes: Sequence[int]) -> Tensor:
        generator = torch.Generator().manual_seed(0)
        return torch.cat([op(torch.empty(size, device="cpu"), generator=generator) for size in sizes])

    return fill([128]).equal(fill([64, 64]))


class _WholeDraw:
    """Flattens a call's tensors in the order in which torch's kernel visits them, and runs it on each slab."""

    def __init__(self, kernel: LocalKernel, arguments: Arguments, context: MeshContext) -> None:
        self._call, self._arguments, self._context = kernel.call, arguments, context
        call = self._call
        self._is_fill = call.written == ["self"]
        self._has_rows = call.name in _BY_ROWS
        shape = call.first.shape
        if not self._is_fill:
            shape = tuple(torch.broadcast_shapes(*(x.shape for x in call.operands.values())))
        self._row_shape = shape[-1:] if self._has_rows else ()
        self._spec = spec_of(context, shape[:-1] if self._has_rows else shape, torch.bool, kernel.solution.output(0))
        order = call.first.order if self._is_fill else None
        self._order = order or tuple(range(self._spec.ndim))

    def run(self) -> Tensor:
        call, spec = self._call, self._spec
        shape = tuple(spec.shape[dim] for dim in self._order)
        own = flat_positions([spec.selection[dim] for dim in self._order], shape)
        flat_layout = self._flat_layout(shape)
        parameters = {
            str(name): self._flat(self._arguments[str(name)]) for name in call.operands if self._is_read(name)
        }
        results: dict[str, Tensor] = {}
        for slab, positions, part in _slabs(prod(shape), own, self._slab_size()):
            tensors = {name: self._gathered(x[part], flat_layout, slab) for name, x in parameters.items()}
            tensors |= {str(name): self._blank(len(slab)) for name in call.written if name not in tensors}
            tensors["result"] = call.op(**self._arguments | tensors)
            for name in map(str, ["self"] if self._is_fill else ["result", *call.written]):
                if name not in results:
                    results[name] = self._place_for(name, tensors[name], own.total)
                results[name][part] = take(tensors[name], 0, positions)
        for name in map(str, call.written):
            written = self._arguments[name].permute(self._order)
            if not written.is_contiguous():
                written.copy_(results[name].view(written.shape))
        if "self" in call.written:
            return self._arguments["self"]
        return results["result"].view(*spec.local_shape, *results["result"].shape[1:])

    def _is_read(self, name: object) -> bool:
        return name not in self._call.written or (name == "self" and not self._is_fill)

    def _slab_size(self) -> int | None:
        """None stands for the whole tensor."""
        if not _draws_in_order(self._call.op) or (self._has_rows and self._call.first.order):
            return None
        if self._has_rows and not _draws_in_order(torch.ops.aten.exponential_.default):
            return None
        return max(_SLAB_SIZE // prod(self._row_shape), 1)

    def _flat_layout(self, shape: Shape) -> Layout:
        def flattened(shard: ResolvedShard) -> ResolvedShard:
            dim = self._order.index(shard.dim)
            return ResolvedShard(0, shard.runs.scale(prod(shape[dim + 1 :])).tile(prod(shape[:dim])))

        return tuple(flattened(each) if isinstance(each, ResolvedShard) else each for each in self._spec.layout)

    def _flat(self, local: Tensor) -> Tensor:
        if self._has_rows:
            return local.flatten(0, -2)
        return local.expand(self._spec.local_shape).permute(self._order).flatten()

    def _gathered(self, part: Tensor, flat_layout: Layout, slab: range) -> Tensor:
        layout = tuple(
            ResolvedShard(0, each.runs.slice(slab.start, slab.stop)) if isinstance(each, ResolvedShard) else each
            for each in flat_layout
        )
        whole = redistribute_local(
            part, self._context, (len(slab), *self._row_shape), layout, replicated(self._context)
        )
        return in_order(whole, self._call.first.order if self._has_rows and self._call.first.ndim == 2 else None)

    def _blank(self, size: int) -> Tensor:
        """torch draws other normal numbers for a tensor that is not contiguous, so the slab must be alike in that."""
        first = self._call.first
        step = 1 if first.is_contiguous or not self._is_fill else 2
        return torch.empty(size * step, dtype=first.dtype, device="cpu")[::step]

    def _place_for(self, name: str, slab: Tensor, size: int) -> Tensor:
        """A flat tensor for this rank's part of an output: the argument's own memory, where that is dense."""
        if name != "result" and (written := self._arguments[name].permute(self._order)).is_contiguous():
            return written.view(-1)
        return slab.new_empty(size, *slab.shape[1:])
