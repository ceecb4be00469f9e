"""Moves a local tensor from one layout to another, one mesh axis at a time."""

from math import prod

import torch
from torch import Tensor

from anyshard.comm import Group, MeshContext
from anyshard.layout import (
    REPLICATE,
    Box,
    Layout,
    Partial,
    Ranges,
    Replicate,
    ResolvedPlacement,
    ResolvedShard,
    Shape,
    intersect,
    local_positions,
    seen_from,
    total,
    without_partial,
)
from anyshard.rules import as_indices, identity


def redistribute_local(local: Tensor, context: MeshContext, shape: Shape, source: Layout, target: Layout) -> Tensor:
    """The local tensor under `target`. It may share memory with `local`, which is never changed."""
    if source == target:
        return local
    current = list(source)
    # Different reductions do not commute, so all old ones finish before a new one starts.
    interim = [
        REPLICATE if isinstance(a, Partial) and isinstance(b, Partial) and a != b else b for a, b in zip(source, target)
    ]
    steps = sorted(enumerate(interim), key=lambda step: _growth(source[step[0]], step[1]))
    for axis, want in [*steps, *enumerate(target)]:
        if (have := current[axis]) == want:
            continue
        others = (*current[:axis], REPLICATE, *current[axis + 1 :])
        seen = [
            seen_from(each, others, context.coordinate) if isinstance(each, ResolvedShard) else each
            for each in (have, want)
        ]
        current[axis] = want
        local = _step(local, context.groups[axis], *seen, has_data=0 not in shape)
    return local


def _growth(have: ResolvedPlacement, want: ResolvedPlacement) -> int:
    """Steps that shrink the local tensor go first."""
    return 3 if isinstance(want, Partial) else isinstance(have, ResolvedShard) - isinstance(want, ResolvedShard)


def _step(local: Tensor, group: Group, have: ResolvedPlacement, want: ResolvedPlacement, *, has_data: bool) -> Tensor:
    shape = list(local.shape)
    if isinstance(have, ResolvedShard):
        shape[have.dim] = have.runs.size
    if not has_data:
        return local.new_empty(_shape_at(shape, want, group.rank))
    if isinstance(want, Partial):
        return _as_addend(local, group.rank, have, want, shape)
    if isinstance(have, Replicate):
        assert isinstance(want, ResolvedShard)
        return take(local, want.dim, want.runs.ranges(group.rank))
    if isinstance(have, ResolvedShard):
        return _exchange(local, group, have, want, shape)
    if isinstance(want, Replicate):
        group.all_reduce(result := local.clone(memory_format=torch.contiguous_format), have.reduce_op)
        return result
    flat, counts = _pack([take(local, want.dim, want.runs.ranges(rank)) for rank in range(group.size)])
    return group.reduce_scatter(flat, counts, have.reduce_op).view(_shape_at(shape, want, group.rank))


def _shape_at(shape: list[int], axis: ResolvedPlacement, rank: int) -> list[int]:
    if not isinstance(axis, ResolvedShard):
        return shape
    return [*shape[: axis.dim], axis.runs.local_size(rank), *shape[axis.dim + 1 :]]


def _as_addend(local: Tensor, rank: int, have: ResolvedPlacement, want: Partial, shape: list[int]) -> Tensor:
    if isinstance(have, Replicate) and (rank == 0 or want.reduce_op in ("max", "min")):
        return local
    result = local.new_full(shape, identity(want.reduce_op, local.dtype))
    if isinstance(have, ResolvedShard):
        put(result, have.dim, have.runs.ranges(rank), local)
    return result


def _exchange(
    local: Tensor, group: Group, have: ResolvedShard, want: ResolvedShard | Replicate, shape: list[int]
) -> Tensor:
    everyone, me = range(group.size), group.rank
    sources = [have.runs.ranges(rank) for rank in everyone]
    result_shape = _shape_at(shape, want, me)
    if isinstance(want, ResolvedShard):
        parts = [want.runs.ranges(rank) for rank in everyone]
        if want.dim == have.dim:
            mine, wanted = sources[me], parts[me]
            parts = [local_positions(intersect(mine, part), mine) for part in parts]
            sources = [local_positions(intersect(source, wanted), wanted) for source in sources]
    slab = prod(size for dim, size in enumerate(result_shape) if dim != have.dim)
    counts = [total(source) * slab for source in sources]
    if isinstance(want, ResolvedShard):
        flat = group.all_to_all(*_pack([take(local, want.dim, part) for part in parts]), counts)
    else:
        flat = group.all_gather(local, counts)
    arrival = [span for source in sources for span in source]
    if prod(result_shape[: have.dim]) == 1 and arrival == sorted(arrival):
        return flat.view(result_shape)
    result = local.new_empty(result_shape)
    for source, piece in zip(sources, flat.split(counts)):
        piece_shape = *result_shape[: have.dim], total(source), *result_shape[have.dim + 1 :]
        put(result, have.dim, source, piece.view(piece_shape))
    return result


def scatter(whole: Tensor, context: MeshContext, layout: Layout, source: Shape) -> Tensor:
    """This rank's part of the tensor that the rank at coordinate `source` gives."""
    local = whole
    for axis, (group, want) in enumerate(zip(context.groups, layout)):
        if not isinstance(want, ResolvedShard):
            group.broadcast(local := local.clone(memory_format=torch.contiguous_format), source[axis])
            continue
        cut = seen_from(want, layout[:axis], context.coordinate)
        shape = _shape_at(list(local.shape), cut, group.rank)
        sends = group.rank == source[axis]
        parts = [take(local, cut.dim, cut.runs.ranges(rank) if sends else []) for rank in range(group.size)]
        counts = [prod(shape) * (rank == source[axis]) for rank in range(group.size)]
        local = group.all_to_all(*_pack(parts), counts).view(shape)
    return redistribute_local(local, context, tuple(whole.shape), without_partial(layout), layout)


def _pack(parts: list[Tensor]) -> tuple[Tensor, list[int]]:
    counts = [part.numel() for part in parts]
    flat = parts[0].new_empty(sum(counts))
    for place, part in zip(flat.split(counts), parts):
        place.view(part.shape).copy_(part)
    return flat, counts


def take(tensor: Tensor, dim: int, ranges: Ranges) -> Tensor:
    if len(ranges) > 1:
        return tensor.index_select(dim, as_indices(ranges, tensor.device))
    return tensor.narrow(dim, ranges[0][0] if ranges else 0, total(ranges))


def take_box(tensor: Tensor, box: Box) -> Tensor:
    for dim, ranges in enumerate(box):
        if total(ranges) != tensor.shape[dim]:
            tensor = take(tensor, dim, ranges)
    return tensor


def put(tensor: Tensor, dim: int, ranges: Ranges, values: Tensor) -> None:
    if len(ranges) > 1:
        tensor.index_copy_(dim, as_indices(ranges, tensor.device), values)
    else:
        take(tensor, dim, ranges).copy_(values)
