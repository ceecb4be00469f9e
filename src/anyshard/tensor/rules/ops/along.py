"""Ops that work along some dims and treat the rest as a batch: scans, sorts, transforms, softmax."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.layout import runs_along
from anyshard.tensor.rules.arithmetic import reduce_partial, widened
from anyshard.tensor.rules.call import Arguments, Call, Slot
from anyshard.tensor.rules.notation import broadcast_labels, broadcast_shape
from anyshard.tensor.rules.registry import as_torch_decomposes, rule, text_rule
from anyshard.tensor.rules.selecting import piece_starts
from anyshard.tensor.rules.sharding import KEEP_WHOLE, Decomposition, Label, Labels, Rule
from anyshard.tensor.rules.solution import LocalShards


def all_but(dims: Sequence[int], ndim: int) -> list[Label]:
    """Labels that let every dim be sharded, except these."""
    return [KEEP_WHOLE if dim in dims else dim for dim in range(ndim)]


@rule("cumprod logcumsumexp cummax cummin glu glu_backward _fft_r2c _fft_c2r _fft_c2c")
def along(call: Call, **options: Any) -> Rule:
    """The rule of an op that needs the dims in its `dim` argument whole."""
    x = call.first
    labels = all_but(x.dims(call["dim"]), x.ndim)
    return Rule(dict.fromkeys(call.operands, labels), [labels], **options)


@rule("cumsum")
def _cumsum(call: Call) -> Rule:
    x = call.first
    dims = x.dims(call["dim"])
    if not x.is_sharded(dims):
        return along(call)
    dim = dims[0]

    def local(shards: LocalShards, args: Arguments) -> Tensor:
        """The running sum of this rank's elements, plus the totals of the other ranks' earlier pieces."""
        source = args["self"]
        if call.get("dtype") is not None:
            dtype = call["dtype"]
        elif call.written:
            dtype = source.dtype
        else:
            dtype = source.new_empty(0).cumsum(0).dtype  # torch promotes integers
        values = widened(source.to(dtype))
        result = values.cumsum(dim)
        if shards.is_sharded("self", dims):
            starts = piece_starts(runs_along(shards.solution.inputs["self"], dim), source.device)
            piece_of_index = torch.searchsorted(starts[1:], shards.indices("self", dim, source.device), right=True)
            totals = result.new_zeros(*values.shape[:dim], len(starts), *values.shape[dim + 1 :])
            totals.index_add_(dim, piece_of_index, values.to(result.dtype))
            shards.all_reduce(totals, "self", dim)
            totals.index_fill_(dim, piece_of_index, 0)  # this rank's own pieces are in `result` already
            result += totals.cumsum(dim).index_select(dim, piece_of_index)
        return source.copy_(result) if call.written else result.to(dtype)

    return Rule({"self": range(x.ndim)}, [range(x.ndim)], local=local, is_traceable=False)


@rule("_softmax _log_softmax _safe_softmax")
def _softmax(call: Call) -> Rule | Decomposition:
    x = call.first
    name = call.name
    dtype = torch.float32 if call.get("half_to_float") else call.requested_dtype
    if not x.is_sharded(x.dims(call["dim"])) or not dtype.is_floating_point:
        return along(call)

    def softmax(x: Tensor, dim: int, _: object) -> Tensor:
        x = widened(x.to(dtype))
        largest = reduce_partial(x.amax(dim, keepdim=True))
        shifted = x - largest
        exponentials = shifted.exp()
        total = reduce_partial(exponentials.sum(dim, keepdim=True))
        result = shifted - total.log() if name == "_log_softmax" else exponentials / total
        if name == "_safe_softmax":
            result = result.masked_fill(largest.isneginf(), 0)
        return result.to(dtype)

    return Decomposition(softmax)


@rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(call: Call) -> Rule | Decomposition:
    dims = call.first.dims(call["dim"])
    is_log = "log" in call.name
    if not any(operand.is_sharded(dims) for operand in call.operands.values()):
        return along(call)

    def backward(grad: Tensor, output: Tensor, dim: int, dtype: torch.dtype) -> Tensor:
        grad, output = widened(grad), widened(output)
        if is_log:
            return (grad - output.exp() * reduce_partial(grad.sum(dim, keepdim=True))).to(dtype)
        return (output * (grad - reduce_partial((grad * output).sum(dim, keepdim=True)))).to(dtype)

    return Decomposition(backward)


text_rule("bucketize.Tensor", "..., -> ...")
text_rule("isin.Tensor_Tensor", "..., -> ...")


@rule("searchsorted.Tensor")
def _searchsorted(call: Call) -> Rule:
    batch = range(call["sorted_sequence"].ndim - 1)
    labels = range(call["self"].ndim)
    return Rule({"sorted_sequence": batch, "sorter": batch, "self": labels}, [labels], may_raise_on=("sorter",))


@rule("linalg_cross")
def _cross(call: Call) -> Rule:
    shape = broadcast_shape([x.shape for x in call.operands.values()])
    vector_dim = call.first.dim(call["dim"])
    inputs: dict[Slot, Labels] = {}
    for slot, x in call.operands.items():
        inputs[slot] = [KEEP_WHOLE if dim == vector_dim else dim for dim in broadcast_labels(x.shape, shape)]
    return Rule(inputs, [all_but([vector_dim], len(shape))])


rule("renorm")(as_torch_decomposes)
