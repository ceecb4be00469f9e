"""Ops that work along some dims and treat the rest as a batch: scans, sorts, transforms, softmax."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard.layout import pieces, runs_along
from anyshard.rules.call import Arguments, Call
from anyshard.rules.ops.arithmetic import reduce_partial, widened
from anyshard.rules.registry import rule, text_rule
from anyshard.rules.sharding import Decomposition, Rule
from anyshard.rules.solution import LocalShards


def all_but(dims: Sequence[int], ndim: int) -> list[Hashable]:
    return [None if dim in dims else dim for dim in range(ndim)]


@rule("cumprod logcumsumexp cummax cummin sort topk glu glu_backward _fft_r2c _fft_c2r _fft_c2c")
def along(call: Call, **options: Any) -> Rule:
    x = call.first
    labels = all_but(x.dims(call["dim"]), x.ndim)
    return Rule(dict.fromkeys(call.operands, labels), [labels], **options)


@rule("cumsum")
def _cumsum(call: Call) -> Rule:
    x = call.first
    if not x.is_sharded(dims := x.dims(call["dim"])):
        return along(call)
    dim = dims[0]

    def local(shards: LocalShards, args: Arguments) -> Tensor:
        """The running sum of this device's elements, plus the totals of the others' earlier pieces."""
        source = args["self"]
        dtype = call.get("dtype") or (source.dtype if call.written else source.new_empty(0).cumsum(0).dtype)
        values = widened(source.to(dtype))
        result = values.cumsum(dim)
        if shards.is_sharded("self", dims):
            stops = [stop for _, stop in pieces(runs_along(shards.solution.inputs["self"], dim), x.shape[dim])]
            indices = shards.indices("self", dim, source.device)
            piece = torch.searchsorted(indices.new_tensor(stops), indices, right=True)
            totals = result.new_zeros(*values.shape[:dim], len(stops), *values.shape[dim + 1 :])
            shards.add_up(totals.index_add_(dim, piece, values.to(result.dtype)), "self", dim)
            result += totals.index_fill_(dim, piece, 0).cumsum(dim).index_select(dim, piece)
        return source.copy_(result) if call.written else result.to(dtype)

    return Rule({"self": range(x.ndim)}, [range(x.ndim)], local=local)


@rule("_softmax _log_softmax _safe_softmax")
def _softmax(call: Call) -> Rule | Decomposition:
    x, name = call.first, call.name
    dtype = torch.float32 if call.get("half_to_float") else call.get("dtype") or x.dtype
    if not x.is_sharded(x.dims(call["dim"])) or not dtype.is_floating_point:
        return along(call)

    def softmax(x: Tensor, dim: int, _: object) -> Tensor:
        x = widened(x.to(dtype))
        largest = reduce_partial(x.amax(dim, keepdim=True))
        exponentials = (shifted := x - largest).exp()
        total = reduce_partial(exponentials.sum(dim, keepdim=True))
        result = shifted - total.log() if name == "_log_softmax" else exponentials / total
        return (result.masked_fill(largest.isneginf(), 0) if name == "_safe_softmax" else result).to(dtype)

    return Decomposition(softmax)


@rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax_backward(call: Call) -> Rule | Decomposition:
    dims, is_log = call.first.dims(call["dim"]), "log" in call.name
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
text_rule("multinomial", "... _ -> ...", may_raise_on=("self",), stand_in_value=1)


@rule("searchsorted.Tensor")
def _searchsorted(call: Call) -> Rule:
    table, values = call["sorted_sequence"], call["self"]
    batch = range(table.ndim - 1)
    labels = range(values.ndim)
    return Rule({"sorted_sequence": batch, "sorter": batch, "self": labels}, [labels], may_raise_on=("sorter",))
