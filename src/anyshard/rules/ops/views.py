"""Views, as functions from runs to runs."""

from collections.abc import Sequence
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.layout import ResolvedShard, Runs, Shape
from anyshard.rules.call import Arguments, Call, dense_strides
from anyshard.rules.registry import FAMILIES, decomposed, rule
from anyshard.rules.sharding import Decomposition, Remap, Sharding
from anyshard.rules.solution import LocalShards

aten = torch.ops.aten


def _moving(dims: Sequence[int | None], **options: Any) -> Remap:
    """A view that takes each dim, unchanged, to the listed position. None is a dim that must be whole."""
    return Remap(lambda cut: None if (dim := dims[cut.dim]) is None else ResolvedShard(dim, cut.runs), **options)


@rule("alias detach")
def _alias(call: Call) -> Remap:
    return _moving(range(call.first.ndim))


@rule("view_as_real")
def _as_real(call: Call) -> Remap:
    return _moving(range(call.first.ndim), commutes_with=("sum",))


@rule("view_as_complex view.dtype")
def _reinterpret(call: Call) -> Remap:
    x = call.first
    same_width = call.on_meta.dtype.itemsize == x.dtype.itemsize
    return _moving([*range(x.ndim - 1), x.ndim - 1 if same_width else None], linear=())


@rule("t transpose permute")
def _permute(call: Call) -> Remap:
    x = call.first
    order = [x.dim(dim) for dim in call.get("dims") or range(x.ndim)]
    if call.name != "permute" and x.ndim > 1:
        a, b = x.dim(call.get("dim0") or 0), x.dim(call.arguments.get("dim1", 1))
        order[a], order[b] = b, a
    return _moving([order.index(dim) for dim in range(x.ndim)])


@rule("unsqueeze")
def _unsqueeze(call: Call) -> Remap:
    new = call["dim"] % (call.first.ndim + 1)
    return _moving([dim + (dim >= new) for dim in range(call.first.ndim)])


@rule("diagonal")
def _diagonal(call: Call) -> Remap:
    x = call.first
    kept = [dim for dim in range(x.ndim) if dim not in (x.dim(call["dim1"]), x.dim(call["dim2"]))]
    return _moving([kept.index(dim) if dim in kept else None for dim in range(x.ndim)])


@rule("unfold")
def _unfold(call: Call) -> Remap:
    return _moving([None if dim == call.first.dim(call["dimension"]) else dim for dim in range(call.first.ndim)])


def _refolded(cut: ResolvedShard, old: Shape, new: Shape) -> ResolvedShard | None:
    """The cut that gives every element the same owner after a reshape, if there is one."""
    outer = prod(old[: cut.dim])
    outers = [1, *accumulate(new, mul)]
    same = [dim for dim, size in enumerate(new) if (outers[dim], size) == (outer, old[cut.dim])]
    if same or 0 in old:
        return ResolvedShard(same[0], cut.runs) if same else None
    flat = cut.runs.scale(prod(old[cut.dim + 1 :])).tile(outer)
    # Several dims fit when one rank holds everything.
    for dim in sorted(range(len(new)), key=lambda dim: (new[dim] == 1, outers[dim] != outer)):
        if runs := flat.factor(outers[dim], new[dim], prod(new[dim + 1 :])):
            return ResolvedShard(dim, runs)
    return None


@rule("view.default")
def _view(call: Call) -> Remap:
    x = call.first
    try:
        new, is_possible = tuple(call.on_meta.shape), True
    except RuntimeError:
        # Results here may be laid out in memory unlike torch's own, so strides never forbid a view.
        call.on_meta = x.on_meta(dense_strides(x.shape)).view(call["size"])
        new, is_possible = tuple(call.on_meta.shape), False
    merges = not {*accumulate(x.shape, mul)} <= {1, *accumulate(new, mul)}
    return Remap(
        lambda cut: _refolded(cut, x.shape, new),
        needs_dense_copy=not is_possible or (merges and not x.on_meta().is_contiguous()),
        arguments=lambda shards: {"size": shards.output_shape(new)},
    )


@decomposed("_unsafe_view _reshape_alias")
def _plain_view(x: Tensor, size: Sequence[int], *strides: object) -> Tensor:
    return x.view(size)


@rule("squeeze")
def _squeeze(call: Call) -> Remap | Decomposition:
    x = call.first
    listed = range(x.ndim) if "dim" not in call.arguments else x.dims(call["dim"]) if call["dim"] != [] else []
    # A local size of 1 must stay, so the dims are always spelled out.
    dims = [dim for dim in listed if x.shape[dim] == 1]
    if call.op is not aten.squeeze.dims:
        return Decomposition(lambda x, *_: aten.squeeze.dims(x, dims))
    new = tuple(call.on_meta.shape)
    return Remap(lambda cut: _refolded(cut, x.shape, new), arguments=lambda shards: {"dim": dims})


@rule("expand")
def _expand(call: Call) -> Remap:
    old, new = call.first.shape, tuple(call.on_meta.shape)
    added = len(new) - len(old)

    def follow(cut: ResolvedShard) -> ResolvedShard:
        return ResolvedShard(cut.dim + added, cut.runs.scale(new[cut.dim + added]) if old[cut.dim] == 1 else cut.runs)

    return Remap(follow, arguments=lambda shards: {"size": shards.output_shape(new)})


def _sliced(cut: ResolvedShard, dim: int, start: int, stop: int, step: int = 1) -> ResolvedShard:
    return ResolvedShard(dim, cut.runs.slice(start, stop, step)) if cut.dim == dim else cut


def _has_one_run_each(runs: Runs) -> bool:
    return runs.repeat == 1 and len({rank for rank, _ in runs.period}) == len(runs.period)


@rule("slice.Tensor")
def _slice(call: Call) -> Remap:
    x, _ = call.first, call.on_meta
    dim = x.dim(call["dim"])
    start, stop, step = slice(call["start"], call["end"], call["step"]).indices(x.shape[dim])

    def follow(cut: ResolvedShard) -> ResolvedShard | None:
        # Across several runs, every step-th element is not evenly spaced in local memory.
        is_even = step == 1 or cut.dim != dim or _has_one_run_each(cut.runs)
        return _sliced(cut, dim, start, stop, step) if is_even else None

    def arguments(shards: LocalShards) -> Arguments:
        first = start + len(range(start, shards.local_ranges("self", dim)[0][0], step)) * step
        return {"start": shards.count_before("self", dim, first), "end": shards.count_before("self", dim, stop)}

    return Remap(follow, arguments=arguments)


@rule("split_with_sizes")
def _split(call: Call) -> Remap:
    x, _ = call.first, call.on_meta
    dim, edges = x.dim(call["dim"]), [0, *accumulate(call["split_sizes"])]

    def arguments(shards: LocalShards) -> Arguments:
        local = [shards.count_before("self", dim, edge) for edge in edges]
        return {"split_sizes": [stop - start for start, stop in pairwise(local)]}

    return Remap(lambda cut: [_sliced(cut, dim, *part) for part in pairwise(edges)], arguments=arguments)


@rule("split.Tensor unsafe_split.Tensor unsafe_split_with_sizes")
def _split_evenly(call: Call) -> Decomposition:
    sizes = [part.shape[call["dim"]] for part in call.on_meta]
    return Decomposition(lambda x, _, dim: x.split_with_sizes(sizes, dim))


@rule("select.int")
def _select(call: Call) -> Decomposition:
    _ = call.on_meta
    start = call["index"] % call.first.shape[call["dim"]]
    return Decomposition(lambda x, dim, _: aten.slice.Tensor(x, dim, start, start + 1).squeeze(dim))


@decomposed("unbind.int")
def _unbind(x: Tensor, dim: int) -> list[Tensor]:
    return [x.select(dim, index) for index in range(x.size(dim))]


@rule("as_strided")
def _as_strided(call: Call) -> Sharding:
    x, size = call.first, call["size"]
    start = 0 if call["storage_offset"] is None else call["storage_offset"] - x.offset
    reach = start + sum((length - 1) * stride for length, stride in zip(size, call["stride"]))
    is_dense = x.on_meta().permute(x.order or [*range(x.ndim)]).is_contiguous()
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
    view: Any = _view_behind(call.op)

    def copied(*args: Any, **kwargs: Any) -> Tensor | list[Tensor]:
        result = view(*args, **kwargs)
        copies = [
            x.clone(memory_format=torch.contiguous_format) for x in ([result] if isinstance(result, Tensor) else result)
        ]
        return copies[0] if isinstance(result, Tensor) else copies

    return Decomposition(copied)


FAMILIES.append((lambda op: _view_behind(op) is not None, _copy_of_view))
