"""Reading and writing by index. Along a cut dim, each rank serves the indices that it holds."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.rules.call import Arguments, Call, Operand, Slot
from anyshard.rules.notation import broadcast_labels, broadcast_shape
from anyshard.rules.registry import decomposed, rule
from anyshard.rules.sharding import Decomposition, Labels, Rule
from anyshard.rules.solution import LocalShards

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)


def _locate(shards: LocalShards, slot: str, dim: int, index: Tensor, wraps: bool = False) -> tuple[Tensor, Tensor]:
    """A local position for each global index, and whether this device really holds it."""
    size = shards.call.operands[slot].shape[dim]
    if index.dtype not in (torch.int64, torch.int32):
        raise IndexError(f"indices must be int64 or int32, not {index.dtype}")
    if (outside := (index >= size) | (index < (-size if wraps else 0))).any():
        raise IndexError(f"index {int(index[outside][0])} is out of bounds for dimension {dim} with size {size}")
    wanted = (index % size if wraps else index).long().contiguous()
    held = shards.indices(slot, dim, index.device)
    position = torch.searchsorted(held, wanted).clamp_(max=len(held) - 1)
    return position, held[position] == wanted


def _reading(table: str, dim: int, index: str, spread: Callable[[Tensor], Tensor]) -> Any:
    """A lookup in which other ranks' entries count as zero, so that the results add up."""

    def local(shards: LocalShards, args: Arguments) -> Tensor:
        if not shards.is_sharded(table, [dim]):
            return shards.call.op(**args)
        position, mine = _locate(shards, table, dim, args[index])
        return shards.call.op(**args | {index: position}).masked_fill_(spread(~mine), 0)

    return {"local": local, "reduce": "sum", "may_raise_on": (index,)}


def _with_spare(x: Tensor, dims: Sequence[int]) -> Tensor:
    """A copy with one more index along these dims, to take the writes that are meant for other ranks."""
    return aten.constant_pad_nd(x, [width for dim in reversed(range(x.ndim)) for width in (0, int(dim in dims))])


def _without_spare(call: Call, x: Tensor, result: Tensor) -> Tensor:
    result = result[tuple(map(slice, x.shape))]
    return x.copy_(result) if call.written else result


def _writing(call: Call, dim: int, adds: bool) -> Any:
    def local(shards: LocalShards, args: Arguments) -> Tensor:
        if not shards.is_sharded("self", [dim]):
            return call.op(**args)
        x = args["self"]
        position, mine = _locate(shards, "self", dim, args["index"], wraps=call.name == "index_fill")
        changes = {"self": _with_spare(x, [dim]), "index": position.masked_fill_(~mine, x.shape[dim])}
        return _without_spare(call, x, call.op(**args | changes))

    return {"local": local, "may_raise_on": ("index",), **({"reduce": "sum", "added_once": ("self",)} if adds else {})}


def _swapped(ndim: int, dim: int, label: Hashable) -> Labels:
    return [label if each == dim else each for each in range(ndim)]


@rule("embedding")
def _embedding(call: Call) -> Rule:
    ids = range(call["indices"].ndim)
    options = _reading("weight", 0, "indices", lambda foreign: foreign.unsqueeze(-1))
    return Rule({"weight": ["row", "width"], "indices": ids}, [[*ids, "width"]], **options)


@rule("embedding_dense_backward")
def _embedding_backward(call: Call) -> Rule:
    ndim = call["indices"].ndim
    ids = [None] * ndim if call["scale_grad_by_freq"] else range(ndim)
    return Rule({"grad_output": [*ids, "width"], "indices": ids}, [[None, "width"]], reduce="sum")


@rule("index_select")
def _index_select(call: Call) -> Rule | None:
    x, dim = call.first, call.first.dim(call["dim"])
    if not x.ndim:
        return None
    picked = "picked" if call["index"].ndim else None
    options = _reading("self", dim, "index", lambda foreign: foreign.view(-1, *[1] * (x.ndim - 1 - dim)))
    return Rule({"self": range(x.ndim), "index": [picked]}, [_swapped(x.ndim, dim, picked)], **options)


@rule("gather")
def _gather(call: Call) -> Rule | None:
    x, dim = call.first, call.first.dim(call["dim"])
    if call["index"].ndim != x.ndim or not x.ndim or 0 in call["index"].shape:
        return None
    labels = _swapped(x.ndim, dim, "picked")
    return Rule({"self": range(x.ndim), "index": labels}, [labels], **_reading("self", dim, "index", lambda m: m))


@rule("scatter scatter_add scatter_reduce")
def _scatter(call: Call) -> Rule | None:
    x, dim = call.first, call.first.dim(call["dim"])
    if not x.ndim or any(operand.ndim != x.ndim for operand in call.operands.values()) or 0 in call["index"].shape:
        return None
    labels = _swapped(x.ndim, dim, "picked")
    options = _writing(call, dim, adds=call.name == "scatter_add")
    return Rule({"self": range(x.ndim), "index": labels, "src": labels}, [range(x.ndim)], **options)


@rule("index_add index_copy index_fill index_reduce")
def _index_write(call: Call) -> Rule | None:
    x, dim = call.first, call.first.dim(call["dim"])
    if not x.ndim or (call.get("source") and call["source"].ndim != x.ndim):
        return None
    inputs: dict[Slot, Labels] = {"self": range(x.ndim), "index": ["picked"], "source": _swapped(x.ndim, dim, "picked")}
    return Rule(inputs, [range(x.ndim)], **_writing(call, dim, adds=call.name == "index_add"))


@rule("index.Tensor index_put _index_put_impl")
def _advanced(call: Call) -> Rule | Decomposition | None:
    x, indices = call.first, call["indices"]
    given: dict[int, Operand] = {dim: index for dim, index in enumerate(indices) if index is not None}
    if any(index.dtype in _MASKS for index in given.values()):
        return Decomposition(lambda *args: _by_mask(call.op, *args))
    if not given or len(indices) > x.ndim:
        return None
    picked = broadcast_shape([index.shape for index in given.values()])
    rest = [dim for dim in range(x.ndim) if dim not in given]
    # The picked dims take the indexed dims' place if those are neighbours, and else come first.
    at = min(given) if max(given) - min(given) == len(given) - 1 else 0
    labels = [*rest[:at], *(("picked", i) for i in range(len(picked))), *rest[at:]]
    shape = (*(x.shape[dim] for dim in rest[:at]), *picked, *(x.shape[dim] for dim in rest[at:]))
    inputs: dict[Slot, Labels] = {"self": range(x.ndim)}
    for dim, index in given.items():
        inputs["indices", dim] = [i if i is None else ("picked", i) for i in broadcast_labels(index.shape, picked)]

    def local(shards: LocalShards, args: Arguments) -> Tensor:
        table, changed = args["self"], list(args["indices"])
        found = {d: _locate(shards, "self", d, changed[d], True) for d in given if shards.is_sharded("self", [d])}
        for dim, (position, mine) in found.items():
            changed[dim] = position if call.name == "index" else position.masked_fill_(~mine, table.shape[dim])
        if call.name != "index" and found:
            result = call.op(**args | {"self": _with_spare(table, list(found)), "indices": changed})
            return _without_spare(call, table, result)
        result = call.op(**args | {"indices": changed})
        for _, mine in found.values():
            result.masked_fill_(~mine.view(mine.shape + (1,) * (len(rest) - at)), 0)
        return result

    if call.name == "index":
        return Rule(inputs, [labels], reduce="sum", local=local, may_raise_on=("indices",))
    values = call["values"].shape
    if len(values) > len(shape):
        return None
    inputs["values"] = [i if i is None else labels[i] for i in broadcast_labels(values, shape)]  # type: ignore[call-overload]
    # An empty rank's stand-in adds zeros only if the values are cut along with the indices.
    adds = call["accumulate"] and values == shape
    options: Any = {"reduce": "sum", "added_once": ("self",)} if adds else {}
    return Rule(inputs, [range(x.ndim)], local=local, may_raise_on=("indices",), **options)


def _by_mask(op: Any, x: Tensor, indices: Sequence[Tensor | None], *rest: Any) -> Tensor:
    """Advanced indexing with masks, in terms of ops that leave the data where it is."""
    dim, numeric = 0, list[Tensor | None]()
    for index in indices:
        is_mask = index is not None and index.dtype in _MASKS
        if index is not None and is_mask and index.shape != x.shape[dim : dim + index.ndim]:
            raise IndexError(f"a mask of shape {tuple(index.shape)} does not fit dim {dim} of {tuple(x.shape)}")
        dim += index.ndim if index is not None and is_mask else 1
    if len(indices) == 1 and indices[0] is not None:
        mask, inner = indices[0].bool(), x.shape[dim:]
        spread = mask.view(mask.shape + (1,) * len(inner))
        if not rest and inner.numel():
            return x.masked_select(spread).view(-1, *inner)
        if rest and rest[0].ndim <= len(inner) and not rest[1] and rest[0].dtype == x.dtype:
            result = torch.where(spread, rest[0].to(x.device).expand(inner), x)
            return result if op is aten.index_put.default else x.copy_(result)
    for index in indices:
        numeric += index.nonzero().unbind(1) if index is not None and index.dtype in _MASKS else [index]
    return op(x, numeric, *rest)


@decomposed("masked_scatter")
def _masked_scatter(x: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    if mask.dtype is not torch.bool or source.dtype is not x.dtype:
        raise RuntimeError(f"masked_scatter needs a bool mask and a {x.dtype} source")
    if int(mask.sum()) > source.numel():
        raise RuntimeError("masked_scatter: the source has fewer elements than the mask selects")
    if not source.numel():
        return x.clone()
    taken = (mask.reshape(-1).cumsum(0) - 1).clamp(min=0)
    return torch.where(mask, source.reshape(-1).index_select(0, taken).view(x.shape), x)


@decomposed("take")
def _take(x: Tensor, index: Tensor) -> Tensor:
    return aten.index(x.reshape(-1), [index])
