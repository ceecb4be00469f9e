"""Histograms. Each rank counts its own elements, and the counts add up."""

from math import isfinite
from typing import Any

import torch
from torch import Tensor

from anyshard.tensor.rules.call import Arguments, Call, Slot
from anyshard.tensor.rules.registry import rule
from anyshard.tensor.rules.sharding import RANK_PRIVATE, Decomposition, Labels, Rule
from anyshard.tensor.rules.solution import LocalShards


def _range_of(x: Tensor, margin: float) -> tuple[float, float]:
    """The range that torch takes if it is given none. It adds a margin where all values are equal."""
    low, high = (each.item() for each in x.aminmax())
    if not (isfinite(low) and isfinite(high)):
        raise RuntimeError(f"a histogram's range of [{low}, {high}] is not finite")
    if low == high == low + margin:
        raise RuntimeError(f"a histogram of values that are all {low} needs a range")
    return (low - margin, high + margin) if low == high else (low, high)


@rule("histc")
def _histc(call: Call) -> Rule | Decomposition:
    x = call.first
    if call["min"] != call["max"]:
        return Rule({"self": range(x.ndim)}, [()], reduce="sum")
    if x.is_sharded(range(x.ndim)):
        return Decomposition(lambda x, bins, *_: x.histc(bins, *_range_of(x, margin=1)))
    return Rule({}, [()])


@rule("histogram")
def _histogram(call: Call) -> Rule | Decomposition:
    x = call.first
    lacks_range = "range" in call.arguments and call["range"] is None
    if not (lacks_range or call["density"]):
        labels = range(x.ndim)
        # The edges are the same on all ranks, and are no sum.
        return Rule({"self": labels, "weight": labels}, [(), RANK_PRIVATE], reduce="sum")
    if not x.is_sharded(range(x.ndim)):
        return Rule({}, [()])

    def histogram(x: Tensor, bins: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if lacks_range:
            options["range"] = _range_of(x, margin=0.5)
        counts, edges = call.op(x, bins, **options | {"density": False})
        return counts / counts.sum() / edges.diff() if options["density"] else counts, edges

    return Decomposition(histogram)


@rule("bincount")
def _bincount(call: Call) -> Rule:
    def local(shards: LocalShards, args: Arguments) -> Tensor:
        if shards.is_sharded("self", [0]):
            length = args["self"].long().max() + 1
            shards.all_reduce(length, "self", 0, "max")
            args = args | {"minlength": max(int(length), call["minlength"])}
        return torch.ops.aten.bincount(**args)

    inputs: dict[Slot, Labels] = dict.fromkeys(call.operands, ("n",))
    return Rule(inputs, [()], reduce="sum", local=local, may_raise_on=("self",), is_traceable=False)
