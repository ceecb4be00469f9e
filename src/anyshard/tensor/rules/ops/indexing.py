"""Reading and writing by index. Along a sharded dim, each rank serves the indices that it holds."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.layout import Shape
from anyshard.tensor.rules.call import Arguments, Call, Operand, Slot
from anyshard.tensor.rules.notation import broadcast_labels, broadcast_shape
from anyshard.tensor.rules.registry import as_torch_decomposes, decomposed, rule
from anyshard.tensor.rules.sharding import KEEP_WHOLE, Decomposition, Label, Labels, LocalFunction, Rule
from anyshard.tensor.rules.solution import LocalShards

aten = torch.ops.aten
_MASKS = (torch.bool, torch.uint8)


def _locate(
    shards: LocalShards, slot: str, dim: int, index: Tensor, allows_negative: bool = False
) -> tuple[Tensor, Tensor]:
    """Returns a local position for each global index, and a mask of those that this rank really holds."""
    size = shards.call.operands[slot].shape[dim]
    if index.dtype not in (torch.int64, torch.int32):
        raise IndexError(f"indices must be int64 or int32, not {index.dtype}")
    lowest = -size if allows_negative else 0
    outside = (index >= size) | (index < lowest)
    if outside.any():
        raise IndexError(f"index {int(index[outside][0])} is out of bounds for dimension {dim} with size {size}")
    if allows_negative:
        index = index % size
    wanted = index.long().contiguous()
    held = shards.indices(slot, dim, index.device)
    position = torch.searchsorted(held, wanted).clamp_(max=len(held) - 1)
    return position, held[position] == wanted


def _lookup_rule(
    inputs: dict[Slot, Labels],
    output: Labels,
    *,
    table: str,
    dim: int,
    index: str,
    align_mask: Callable[[Tensor], Tensor],
) -> Rule:
    """The rule of an op that looks up the argument `index` along `dim` of the argument `table`.

    Other ranks' entries count as zero, so that the results add up. `align_mask` reshapes a mask of the indices
    so that it broadcasts to the result.
    """

    def local(shards: LocalShards, args: Arguments) -> Tensor:
        if not shards.is_sharded(table, [dim]):
            return shards.call.op(**args)
        position, is_held = _locate(shards, table, dim, args[index])
        result = shards.call.op(**args | {index: position})
        return result.masked_fill_(align_mask(~is_held), 0)

    return Rule(inputs, [output], local=local, reduce="sum", may_raise_on=(index,), is_traceable=False)


def _with_spare(x: Tensor, dims: Sequence[int]) -> Tensor:
    """A copy with one more index along these dims, to take the writes that are meant for other ranks."""
    pad = []
    for dim in reversed(range(x.ndim)):
        pad += [0, 1] if dim in dims else [0, 0]
    return aten.constant_pad_nd(x, pad)


def _without_spare(call: Call, x: Tensor, result: Tensor) -> Tensor:
    """Crops the result of a write to `_with_spare(x)`, and stores it in `x` if the op works in place."""
    result = result[tuple(map(slice, x.shape))]
    return x.copy_(result) if call.written else result


def _write_rule(call: Call, inputs: dict[Slot, Labels], local: LocalFunction, index: str, adds: bool) -> Rule:
    """The rule of an op that writes to its first tensor. If it adds, the ranks may each add some of the values."""
    outputs = [range(call.first.ndim)]
    options: dict[str, Any] = {"reduce": "sum", "added_once": ("self",)} if adds else {}
    return Rule(inputs, outputs, local=local, may_raise_on=(index,), is_traceable=False, **options)


def _write_along(call: Call, dim: int) -> LocalFunction:
    """A kernel that makes only those writes along `dim` whose index this rank holds."""

    def local(shards: LocalShards, args: Arguments) -> Tensor:
        fills_nothing = call.name == "index_fill" and 0 in call.first.shape  # torch then reads no index
        if fills_nothing or not shards.is_sharded("self", [dim]):
            return call.op(**args)
        x = args["self"]
        position, is_held = _locate(shards, "self", dim, args["index"], allows_negative=call.name == "index_fill")
        changes = {"self": _with_spare(x, [dim]), "index": position.masked_fill_(~is_held, x.shape[dim])}
        return _without_spare(call, x, call.op(**args | changes))

    return local


def _relabelled(ndim: int, dim: int, label: Label) -> Labels:
    """Labels each dim with its position, except that `dim` gets `label`."""
    return [label if each == dim else each for each in range(ndim)]


@rule("embedding")
def _embedding(call: Call) -> Rule:
    ids = range(call["indices"].ndim)
    inputs: dict[Slot, Labels] = {"weight": ["row", "width"], "indices": ids}
    return _lookup_rule(
        inputs, [*ids, "width"], table="weight", dim=0, index="indices", align_mask=lambda mask: mask.unsqueeze(-1)
    )


@rule("embedding_dense_backward")
def _embedding_backward(call: Call) -> Rule:
    ndim = call["indices"].ndim
    ids = [KEEP_WHOLE] * ndim if call["scale_grad_by_freq"] else range(ndim)
    return Rule({"grad_output": [*ids, "width"], "indices": ids}, [[KEEP_WHOLE, "width"]], reduce="sum")


@rule("index_select")
def _index_select(call: Call) -> Rule | None:
    x = call.first
    dim = x.dim(call["dim"])
    if not x.ndim:
        return None
    picked = "picked" if call["index"].ndim else KEEP_WHOLE
    inputs: dict[Slot, Labels] = {"self": range(x.ndim), "index": [picked]}
    output = _relabelled(x.ndim, dim, picked)

    def align_mask(mask: Tensor) -> Tensor:
        return mask.view(-1, *[1] * (x.ndim - 1 - dim))

    return _lookup_rule(inputs, output, table="self", dim=dim, index="index", align_mask=align_mask)


@rule("gather")
def _gather(call: Call) -> Rule | None:
    x = call.first
    dim = x.dim(call["dim"])
    if call["index"].ndim != x.ndim or not x.ndim or 0 in call["index"].shape:
        return None
    labels = _relabelled(x.ndim, dim, "picked")
    inputs: dict[Slot, Labels] = {"self": range(x.ndim), "index": labels}
    return _lookup_rule(inputs, labels, table="self", dim=dim, index="index", align_mask=lambda mask: mask)


@rule("scatter scatter_add scatter_reduce")
def _scatter(call: Call) -> Rule | None:
    x = call.first
    dim = x.dim(call["dim"])
    if not x.ndim or any(operand.ndim != x.ndim for operand in call.operands.values()) or 0 in call["index"].shape:
        return None
    labels = _relabelled(x.ndim, dim, "picked")
    inputs: dict[Slot, Labels] = {"self": range(x.ndim), "index": labels, "src": labels}
    return _write_rule(call, inputs, _write_along(call, dim), "index", adds=call.name == "scatter_add")


@rule("index_add index_copy index_fill index_reduce")
def _index_write(call: Call) -> Rule | None:
    x = call.first
    dim = x.dim(call["dim"])
    if not x.ndim or (call.get("source") and call["source"].ndim != x.ndim):
        return None
    inputs: dict[Slot, Labels] = {
        "self": range(x.ndim),
        "index": ["picked"],
        "source": _relabelled(x.ndim, dim, "picked"),
    }
    return _write_rule(call, inputs, _write_along(call, dim), "index", adds=call.name == "index_add")


@rule("index.Tensor _unsafe_index.Tensor index_put _unsafe_index_put _index_put_impl")
def _advanced_indexing(call: Call) -> Rule | Decomposition | None:
    x = call.first
    indices: dict[int, Operand] = {dim: index for dim, index in enumerate(call["indices"]) if index is not None}
    if any(index.dtype in _MASKS for index in indices.values()):
        return Decomposition(lambda *args: _by_mask(call.op, *args))
    if not indices or len(call["indices"]) > x.ndim:
        return None

    # The indices broadcast to the "picked" dims. These take the indexed dims' place if those are neighbours, and
    # otherwise come first.
    picked_shape = broadcast_shape([index.shape for index in indices.values()])
    other_dims = [dim for dim in range(x.ndim) if dim not in indices]
    are_neighbours = max(indices) - min(indices) == len(indices) - 1
    picked_at = min(indices) if are_neighbours else 0
    before, after = other_dims[:picked_at], other_dims[picked_at:]
    picked_labels = [("picked", i) for i in range(len(picked_shape))]
    selection_labels: Labels = [*before, *picked_labels, *after]
    selection_shape = (*(x.shape[dim] for dim in before), *picked_shape, *(x.shape[dim] for dim in after))

    inputs: dict[Slot, Labels] = {"self": range(x.ndim)}
    for dim, index in indices.items():
        inputs["indices", dim] = _broadcast_to(index.shape, picked_shape, picked_labels)
    if "values" not in call.arguments:
        local = partial(_read_held, list(indices), len(after))
        return Rule(
            inputs, [selection_labels], reduce="sum", local=local, may_raise_on=("indices",), is_traceable=False
        )

    values_shape = call["values"].shape
    if len(values_shape) > len(selection_shape):
        return None
    inputs["values"] = _broadcast_to(values_shape, selection_shape, selection_labels)
    # An empty rank's stand-in adds zeros only if the values are sharded along with the indices.
    adds = call["accumulate"] and values_shape == selection_shape
    return _write_rule(call, inputs, partial(_write_held, list(indices)), "indices", adds)


def _broadcast_to(shape: Shape, target: Shape, target_labels: Labels) -> Labels:
    """The labels of a tensor that broadcasts to another, whose labels are known."""
    return [KEEP_WHOLE if dim is KEEP_WHOLE else target_labels[dim] for dim in broadcast_labels(shape, target)]


def _locate_all(shards: LocalShards, dims: list[int], indices: list[Tensor]) -> dict[int, tuple[Tensor, Tensor]]:
    """The result of `_locate` for each of the indexed dims that is sharded."""
    return {
        dim: _locate(shards, "self", dim, indices[dim], allows_negative=True)
        for dim in dims
        if shards.is_sharded("self", [dim])
    }


def _read_held(dims: list[int], trailing_dims: int, shards: LocalShards, args: Arguments) -> Tensor:
    """Runs `index`, with zeros for the elements that other ranks hold. `trailing_dims` follow the picked ones."""
    indices = list(args["indices"])
    located = _locate_all(shards, dims, indices)
    for dim, (position, _) in located.items():
        indices[dim] = position
    result = shards.call.op(**args | {"indices": indices})
    for _, is_held in located.values():
        result.masked_fill_(~is_held.view(is_held.shape + (1,) * trailing_dims), 0)
    return result


def _write_held(dims: list[int], shards: LocalShards, args: Arguments) -> Tensor:
    """Runs `index_put`, for only the elements that this rank holds."""
    call = shards.call
    x = args["self"]
    indices = list(args["indices"])
    located = _locate_all(shards, dims, indices)
    if not located:
        return call.op(**args | {"indices": indices})
    for dim, (position, is_held) in located.items():
        indices[dim] = position.masked_fill_(~is_held, x.shape[dim])
    result = call.op(**args | {"self": _with_spare(x, list(located)), "indices": indices})
    return _without_spare(call, x, result)


def _by_mask(op: _torch.Op, x: Tensor, indices: Sequence[Tensor | None], *write_args: Any) -> Tensor:
    """Advanced indexing with masks, in terms of ops that leave the data where it is.

    `write_args` is empty for a read. For a write it starts with the values, and whether to accumulate them.
    """
    dim = 0
    for index in indices:
        if index is None or index.dtype not in _MASKS:
            dim += 1
            continue
        if index.shape != x.shape[dim : dim + index.ndim]:
            raise IndexError(f"a mask of shape {tuple(index.shape)} does not fit dim {dim} of {tuple(x.shape)}")
        dim += index.ndim

    if len(indices) == 1 and indices[0] is not None:
        mask = indices[0].bool()
        inner_shape = x.shape[dim:]
        mask = mask.view(mask.shape + (1,) * len(inner_shape))
        if write_args:
            values, accumulate = write_args[:2]
            if values.ndim <= len(inner_shape) and not accumulate and values.dtype == x.dtype:
                result = torch.where(mask, values.to(x.device).expand(inner_shape), x)
                return result if op is aten.index_put.default else x.copy_(result)
        elif inner_shape.numel():
            return x.masked_select(mask).view(-1, *inner_shape)

    integer_indices: list[Tensor | None] = []
    for index in indices:
        if index is not None and index.dtype in _MASKS:
            integer_indices += index.nonzero().unbind(1)
        else:
            integer_indices.append(index)
    return op(x, integer_indices, *write_args)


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


@decomposed("put")
def _put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool) -> Tensor:
    if index.numel() != source.numel():
        raise IndexError(f"put needs as many values as indices, not {source.numel()} for {index.numel()}")
    return aten.index_put(x.reshape(-1), [index.reshape(-1)], source.reshape(-1), accumulate).view(x.shape)


@rule("nonzero_static")
def _nonzero_static(call: Call) -> Decomposition:
    call.check_arguments()

    def nonzero(x: Tensor, *, size: int, fill_value: int) -> Tensor:
        found = x.nonzero()[:size]
        return aten.constant_pad_nd(found, [0, 0, 0, size - len(found)], fill_value)

    return Decomposition(nonzero)


rule("_unsafe_masked_index _unsafe_masked_index_put_accumulate")(as_torch_decomposes)
