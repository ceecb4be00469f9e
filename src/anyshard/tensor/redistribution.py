"""Moves a local tensor from one layout to another, one mesh axis at a time."""

from math import prod

import torch
from torch import Tensor

from anyshard.distributed import Group, MeshContext
from anyshard.layout import (
    REPLICATE,
    Layout,
    Partial,
    Replicate,
    ResolvedPlacement,
    ResolvedShard,
    Runs,
    Shape,
    seen_from,
    without_partial,
)
from anyshard.tensor.rules import identity, put, take


def redistribute_local(local: Tensor, context: MeshContext, shape: Shape, source: Layout, target: Layout) -> Tensor:
    """Returns the local tensor under `target`. It may share memory with `local`, which is never changed."""
    if source == target:
        return local
    current = list(source)
    for axis, want in _steps(source, target):
        have = current[axis]
        if have == want:
            continue
        others = (*current[:axis], REPLICATE, *current[axis + 1 :])
        current[axis] = want
        if isinstance(have, ResolvedShard):
            have = seen_from(have, others, context.coordinate)
        if isinstance(want, ResolvedShard):
            want = seen_from(want, others, context.coordinate)
        local = _change_placement(local, context.groups[axis], have, want, has_data=0 not in shape)
    return local


def is_local_change(source: Layout, target: Layout) -> bool:
    """Whether a redistribution sends nothing."""
    return all(have in (want, REPLICATE) for have, want in zip(source, target))


def _steps(source: Layout, target: Layout) -> list[tuple[int, ResolvedPlacement]]:
    """The mesh axes in the order in which they change, each with its next placement. Some steps change nothing."""
    # Different reductions do not commute, so all old ones finish before a new one starts.
    interim = [
        REPLICATE if isinstance(have, Partial) and isinstance(want, Partial) and have != want else want
        for have, want in zip(source, target)
    ]
    to_interim = sorted(enumerate(interim), key=lambda step: _step_order(source[step[0]], step[1]))
    return [*to_interim, *enumerate(target)]


def _step_order(have: ResolvedPlacement, want: ResolvedPlacement) -> int:
    """A sort key: steps that shrink the local tensor go first, and those that make it partial go last."""
    if isinstance(want, Partial):
        return 3
    if isinstance(have, ResolvedShard) == isinstance(want, ResolvedShard):
        return 1
    return 0 if isinstance(want, ResolvedShard) else 2


def _change_placement(
    local: Tensor, group: Group, have: ResolvedPlacement, want: ResolvedPlacement, *, has_data: bool
) -> Tensor:
    """Changes the placement along one mesh axis, whose ranks form `group`."""
    shape = list(local.shape)  # as it would be if this axis were replicated
    if isinstance(have, ResolvedShard):
        shape[have.dim] = have.runs.size
    if not has_data:
        return local.new_empty(_shape_at(shape, want, group.rank))
    if isinstance(want, Partial):
        return _as_partial(local, group.rank, have, want, shape)
    if isinstance(have, Replicate):
        assert isinstance(want, ResolvedShard)
        return take(local, want.dim, want.runs.indices(group.rank))
    if isinstance(have, ResolvedShard):
        return _exchange(local, group, have, want, shape)
    if isinstance(want, Replicate):
        result = local.clone(memory_format=torch.contiguous_format)
        group.all_reduce(result, have.reduce_op)
        return result
    flat, counts = _pack(local, want.dim, want.runs, group.size)
    return group.reduce_scatter(flat, counts, have.reduce_op).view(_shape_at(shape, want, group.rank))


def _shape_at(shape: list[int], placement: ResolvedPlacement, rank: int) -> list[int]:
    """The shape of the part that `placement` gives to `rank`."""
    if not isinstance(placement, ResolvedShard):
        return shape
    return [*shape[: placement.dim], placement.runs.local_size(rank), *shape[placement.dim + 1 :]]


def _as_partial(local: Tensor, rank: int, have: ResolvedPlacement, want: Partial, shape: list[int]) -> Tensor:
    """Makes a tensor partial with no communication: a rank has the reduction's identity where it adds nothing."""
    if isinstance(have, Replicate) and (rank == 0 or want.reduce_op in ("max", "min")):
        return local
    result = local.new_full(shape, identity(want.reduce_op, local.dtype))
    if isinstance(have, ResolvedShard):
        put(result, have.dim, have.runs.indices(rank), local)
    return result


def _exchange(
    local: Tensor, group: Group, have: ResolvedShard, want: ResolvedShard | Replicate, shape: list[int]
) -> Tensor:
    """Gathers a sharded tensor, or shards it in another way."""
    result_shape = _shape_at(shape, want, group.rank)
    # The rank that sends each position along `have.dim` of the result.
    senders = have.runs
    if isinstance(want, ResolvedShard):
        receivers = want.runs  # of each position along `want.dim` of `local`
        if want.dim == have.dim:
            senders = have.runs.within(want.runs.indices(group.rank))
            receivers = want.runs.within(have.runs.indices(group.rank))
    elements_per_index = prod(size for dim, size in enumerate(result_shape) if dim != have.dim)
    counts = [count * elements_per_index for count in senders.sizes(group.size)]
    if isinstance(want, ResolvedShard):
        flat = group.all_to_all(*_pack(local, want.dim, receivers, group.size), counts)
    else:
        flat = group.all_gather(local, counts)

    is_in_rank_order = senders.has_one_run_each and list(senders.local_sizes) == sorted(senders.local_sizes)
    if prod(result_shape[: have.dim]) == 1 and is_in_rank_order:
        return flat.view(result_shape)  # it has arrived as the result lies in memory
    result, arrived = local.new_empty(result_shape), flat.split(counts)
    for rank, indices in senders.by_rank().items():
        piece_shape = *result_shape[: have.dim], indices.total, *result_shape[have.dim + 1 :]
        put(result, have.dim, indices, arrived[rank].view(piece_shape))
    return result


def scatter(whole: Tensor, context: MeshContext, layout: Layout, source: Shape) -> Tensor:
    """This rank's part of the tensor that the rank at coordinate `source` gives."""
    local = whole
    for axis, (group, want) in enumerate(zip(context.groups, layout)):
        if not isinstance(want, ResolvedShard):
            local = local.clone(memory_format=torch.contiguous_format)
            group.broadcast(local, source[axis])
            continue
        shard = seen_from(want, layout[:axis], context.coordinate)
        shape = _shape_at(list(local.shape), shard, group.rank)
        if group.rank == source[axis]:
            sent = _pack(local, shard.dim, shard.runs, group.size)
        else:
            sent = local.new_empty(0), [0] * group.size
        counts = [prod(shape) if rank == source[axis] else 0 for rank in range(group.size)]
        local = group.all_to_all(*sent, counts).view(shape)
    return redistribute_local(local, context, tuple(whole.shape), without_partial(layout), layout)


def _pack(tensor: Tensor, dim: int, receivers: Runs, ranks: int) -> tuple[Tensor, list[int]]:
    """Copies the ranks' parts of a dim end to end into one flat tensor. Returns that, and each one's elements."""
    elements_per_index = prod(size for each, size in enumerate(tensor.shape) if each != dim)
    counts = [count * elements_per_index for count in receivers.sizes(ranks)]
    flat = tensor.new_empty(sum(counts))
    places = flat.split(counts)
    for rank, indices in receivers.by_rank().items():
        part = take(tensor, dim, indices)
        places[rank].view(part.shape).copy_(part)
    return flat, counts
