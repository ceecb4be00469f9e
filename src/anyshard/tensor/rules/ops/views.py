"""Views. Each rule says how the output is sharded, given how the input is."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.layout import ResolvedShard, Shape
from anyshard.tensor.rules.call import Arguments, Call, dense_strides
from anyshard.tensor.rules.registry import FALLBACKS, decomposed, rule
from anyshard.tensor.rules.sharding import KEEP_WHOLE, MUST_MOVE, Decomposition, Remap, Sharding
from anyshard.tensor.rules.solution import LocalShards

aten = torch.ops.aten


def _dims_to(positions: Sequence[int | None], **options: Any) -> Remap:
    """The rule of a view that takes each dim, unchanged, to the listed position. KEEP_WHOLE marks any other dim."""

    def follow(shard: ResolvedShard) -> ResolvedShard | None:
        position = positions[shard.dim]
        return MUST_MOVE if position is KEEP_WHOLE else ResolvedShard(position, shard.runs)

    return Remap(follow, **options)


@rule("alias detach")
def _alias(call: Call) -> Remap:
    return _dims_to(range(call.first.ndim))


@rule("view_as_real")
def _as_real(call: Call) -> Remap:
    return _dims_to(range(call.first.ndim), commutes_with=("sum",))


@rule("view_as_complex view.dtype")
def _reinterpret(call: Call) -> Remap:
    x = call.first
    same_width = call.on_meta.dtype.itemsize == x.dtype.itemsize
    return _dims_to([*range(x.ndim - 1), x.ndim - 1 if same_width else KEEP_WHOLE], linear=())


@rule("t transpose permute")
def _permute(call: Call) -> Remap:
    x = call.first
    listed = call["dims"] if call.get("dims") else range(x.ndim)
    order = [x.dim(dim) for dim in listed]
    if call.name != "permute" and x.ndim > 1:
        # `t` has no such arguments, and swaps dims 0 and 1.
        a = x.dim(call.arguments.get("dim0", 0))
        b = x.dim(call.arguments.get("dim1", 1))
        order[a], order[b] = b, a
    return _dims_to([order.index(dim) for dim in range(x.ndim)])


@rule("unsqueeze")
def _unsqueeze(call: Call) -> Remap:
    new = call["dim"] % (call.first.ndim + 1)
    return _dims_to([dim if dim < new else dim + 1 for dim in range(call.first.ndim)])


@rule("diagonal")
def _diagonal(call: Call) -> Remap:
    x = call.first
    kept = [dim for dim in range(x.ndim) if dim not in (x.dim(call["dim1"]), x.dim(call["dim2"]))]
    return _dims_to([kept.index(dim) if dim in kept else KEEP_WHOLE for dim in range(x.ndim)])


@rule("unfold")
def _unfold(call: Call) -> Remap:
    x = call.first
    return _dims_to([KEEP_WHOLE if dim == x.dim(call["dimension"]) else dim for dim in range(x.ndim)])


def _reshaped(shard: ResolvedShard, old: Shape, new: Shape) -> ResolvedShard | None:
    """The placement that gives every element the same owner after a reshape, or MUST_MOVE if there is none."""
    # A dim's outer size is the product of the sizes before it.
    old_outer = prod(old[: shard.dim])
    new_outers = [1, *accumulate(new, mul)]
    for dim, size in enumerate(new):
        if new_outers[dim] == old_outer and size == old[shard.dim]:  # the reshape leaves this dim as it is
            return ResolvedShard(dim, shard.runs)
    if 0 in old:
        return MUST_MOVE
    flat_runs = shard.runs.scale(prod(old[shard.dim + 1 :])).tile(old_outer)
    # Several dims fit when one rank holds everything. Prefer one longer than 1, then one that starts as the old did.
    for dim in sorted(range(len(new)), key=lambda dim: (new[dim] == 1, new_outers[dim] != old_outer)):
        runs = flat_runs.factor(new_outers[dim], new[dim], prod(new[dim + 1 :]))
        if runs is not None:
            return ResolvedShard(dim, runs)
    return MUST_MOVE


@rule("view.default")
def _view(call: Call) -> Remap:
    x = call.first
    strides_allow_view = True
    try:
        call.check_arguments()
    except RuntimeError:
        # Results here may be laid out in memory unlike torch's own, so strides never forbid a view.
        call.on_meta = x.on_meta(dense_strides(x.shape)).view(call["size"])
        strides_allow_view = False
    new = tuple(call.on_meta.shape)
    old_boundaries = set(accumulate(x.shape, mul))
    new_boundaries = {1, *accumulate(new, mul)}
    merges_dims = not old_boundaries <= new_boundaries
    return Remap(
        lambda shard: _reshaped(shard, x.shape, new),
        needs_dense_copy=not strides_allow_view or (merges_dims and not x.is_contiguous),
        arguments=lambda shards: {"size": shards.output_shape(new)},
    )


@decomposed("_unsafe_view _reshape_alias")
def _plain_view(x: Tensor, size: Sequence[int], *strides: object) -> Tensor:
    return x.view(size)


@rule("squeeze")
def _squeeze(call: Call) -> Remap | Decomposition:
    x = call.first
    listed: Sequence[int]
    if "dim" not in call.arguments:
        listed = range(x.ndim)
    elif call["dim"] == []:  # unlike in a reduction, this means no dims
        listed = []
    else:
        listed = x.dims(call["dim"])
    # A local size of 1 must stay, so the dims are always spelled out.
    dims = [dim for dim in listed if x.shape[dim] == 1]
    if call.op is not aten.squeeze.dims:
        return Decomposition(lambda x, *_: aten.squeeze.dims(x, dims))
    new = tuple(call.on_meta.shape)
    return Remap(lambda shard: _reshaped(shard, x.shape, new), arguments=lambda shards: {"dim": dims})


@rule("expand")
def _expand(call: Call) -> Remap:
    old, new = call.first.shape, tuple(call.on_meta.shape)
    added = len(new) - len(old)

    def follow(shard: ResolvedShard) -> ResolvedShard:
        dim = shard.dim + added
        runs = shard.runs.scale(new[dim]) if old[shard.dim] == 1 else shard.runs
        return ResolvedShard(dim, runs)

    return Remap(follow, arguments=lambda shards: {"size": shards.output_shape(new)})


def _sliced(shard: ResolvedShard, dim: int, start: int, stop: int, step: int = 1) -> ResolvedShard:
    return ResolvedShard(dim, shard.runs.slice(start, stop, step)) if shard.dim == dim else shard


@rule("slice.Tensor")
def _slice(call: Call) -> Remap:
    call.check_arguments()
    x = call.first
    dim = x.dim(call["dim"])
    start, stop, step = slice(call["start"], call["end"], call["step"]).indices(x.shape[dim])

    def arguments(shards: LocalShards) -> Arguments:
        first_held = shards.held("self", dim).span.start
        steps_before = len(range(start, first_held, step))
        first = start + steps_before * step
        return {"start": shards.count_before("self", dim, first), "end": shards.count_before("self", dim, stop)}

    # `tensor/special.py` serves the steps that cross several runs of a rank, which no local view can follow.
    def follow(shard: ResolvedShard) -> ResolvedShard | None:
        is_even = step == 1 or shard.dim != dim or shard.runs.has_one_run_each
        return _sliced(shard, dim, start, stop, step) if is_even else MUST_MOVE

    return Remap(follow, arguments=arguments)


@rule("split_with_sizes")
def _split(call: Call) -> Remap:
    call.check_arguments()
    x = call.first
    dim = x.dim(call["dim"])
    edges = [0, *accumulate(call["split_sizes"])]

    def arguments(shards: LocalShards) -> Arguments:
        local = [shards.count_before("self", dim, edge) for edge in edges]
        return {"split_sizes": [stop - start for start, stop in pairwise(local)]}

    return Remap(lambda shard: [_sliced(shard, dim, *part) for part in pairwise(edges)], arguments=arguments)


@rule("split.Tensor unsafe_split.Tensor unsafe_split_with_sizes")
def _split_evenly(call: Call) -> Decomposition:
    sizes = [part.shape[call["dim"]] for part in call.on_meta]
    return Decomposition(lambda x, _, dim: x.split_with_sizes(sizes, dim))


@rule("select.int")
def _select(call: Call) -> Decomposition:
    call.check_arguments()
    start = call["index"] % call.first.shape[call["dim"]]
    return Decomposition(lambda x, dim, _: aten.slice.Tensor(x, dim, start, start + 1).squeeze(dim))


@decomposed("unbind.int")
def _unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.size(dim))]


@rule("as_strided")
def _as_strided(call: Call) -> Sharding:
    x = call.first
    size = call["size"]
    start = 0 if call["storage_offset"] is None else call["storage_offset"] - x.offset
    reach = start + sum((length - 1) * stride for length, stride in zip(size, call["stride"]))
    order = x.order
    if order is None:
        order = tuple(range(x.ndim))
    is_dense = x.on_meta().permute(order).is_contiguous()
    if 0 not in size and not (is_dense and start >= 0 and reach < prod(x.shape)):
        raise NotImplementedError(
            "as_strided cannot reach outside a sharded tensor's own elements: call it on full_tensor()"
        )

    def local(shards: LocalShards, args: Arguments) -> Tensor:
        return args["self"].as_strided(size, call["stride"], args["self"].storage_offset() + start)

    return Sharding(local=local)


def _view_behind(op: _torch.Op) -> _torch.Op | None:
    """The view op of which `op` returns a copy."""
    name = _torch.signature(op).name
    view = _torch.twin(op, name.removesuffix("_copy")) if name.endswith("_copy") else None
    return view if view and _torch.signature(view).returns_view else None


def _copy_of_view(call: Call) -> Decomposition:
    view = _view_behind(call.op)
    assert view is not None

    def copied(*args: Any, **kwargs: Any) -> Tensor | list[Tensor]:
        result = view(*args, **kwargs)
        if isinstance(result, Tensor):
            return result.clone(memory_format=torch.contiguous_format)
        return [each.clone(memory_format=torch.contiguous_format) for each in result]

    return Decomposition(copied)


FALLBACKS.append((lambda op: _view_behind(op) is not None, _copy_of_view))
