"""Ops that depend on the order of the values: sorting, the largest few, medians and distinct values."""

from collections.abc import Iterator
from math import prod
from typing import Any

import torch
from torch import Tensor

from anyshard.layout import REPLICATE, ResolvedPlacement, ResolvedShard, Runs, runs_along
from anyshard.tensor.rules.arithmetic import reduce_partial
from anyshard.tensor.rules.call import Call, Operand, Slot
from anyshard.tensor.rules.exchanges import sorting
from anyshard.tensor.rules.ops.along import along
from anyshard.tensor.rules.ops.reductions import over_dims
from anyshard.tensor.rules.registry import rule
from anyshard.tensor.rules.sharding import Decomposition, Rule, Sharding, Strategy


def _is_sharded_and_ordered(x: Operand, dim: int) -> bool:
    return x.is_sharded([dim]) and not x.dtype.is_complex


def _must_share_lines(x: Operand, dim: int) -> bool:
    """Whether no other dim is long enough to take over the sharding, so that each rank could sort whole lines."""
    if not _is_sharded_and_ordered(x, dim):
        return False
    holders = prod(len(runs.local_sizes) for runs in runs_along(x.layout, dim))
    return max((size for each, size in enumerate(x.shape) if each != dim), default=1) < max(holders, 2)


@rule("sort")
def _sort(call: Call) -> Rule:
    dim = call.first.dim(call["dim"])

    def keeping_shards(placements: dict[Slot, ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        shard = placements["self"]
        if isinstance(shard, ResolvedShard) and shard.dim == dim:
            in_rank_order = ResolvedShard(dim, Runs.from_sizes(shard.runs.sizes(ranks)))
            yield Strategy([in_rank_order], [in_rank_order], sorting.EXCHANGE)

    if not _must_share_lines(call.first, dim):
        return along(call)
    return along(call, further=keeping_shards, local=sorting.sort)


@rule("topk")
def _top(call: Call) -> Rule | Decomposition:
    x, k = call.first, call["k"]
    dim = x.dim(call["dim"])
    if not _is_sharded_and_ordered(x, dim) or not 0 <= k <= x.shape[dim] or x.dtype is torch.bool:
        return along(call)

    def from_candidates(placements: dict[Slot, ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        shard = placements["self"]
        if isinstance(shard, ResolvedShard) and shard.dim == dim:
            yield Strategy([shard], [REPLICATE], sorting.EXCHANGE)

    def by_sorting(x: Tensor, k: int, dim: int, largest: bool, _: bool) -> tuple[Tensor, ...]:
        return tuple(each.narrow(dim, 0, k).clone() for each in x.sort(stable=True, dim=dim, descending=largest))

    offers = max(sum(min(k, size) for size in runs.local_sizes.values()) for runs in runs_along(x.layout, dim))
    if 2 * offers > x.shape[dim]:
        return Decomposition(by_sorting)
    return along(call, further=from_candidates, local=sorting.top)


@rule("median nanmedian")
def _median(call: Call) -> Sharding | Decomposition:
    x, skips_nans = call.first, call.name == "nanmedian"
    has_dim = "dim" in call.arguments

    def median(x: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, ...]:
        size = x.shape[dim]
        numbers = reduce_partial((x == x).sum(dim, keepdim=True))
        if skips_nans:
            position = (torch.where(numbers > 0, numbers, size) - 1) // 2
        else:  # NaNs come last, and the first of them is the result
            position = torch.where(numbers < size, numbers, (size - 1) // 2)
        found = (reduce_partial(each.gather(dim, position)) for each in x.sort(stable=True, dim=dim))
        return tuple(each if keepdim else each.squeeze(dim) for each in found)

    if x.dtype is not torch.bool and not x.dtype.is_complex:
        if has_dim and _must_share_lines(x, x.dim(call["dim"])):
            return Decomposition(median)
        if not has_dim and x.is_sharded(range(x.ndim)):
            return Decomposition(lambda x: median(x.reshape(-1), 0, False)[0])
    return over_dims(call)


@rule("_unique _unique2 unique_consecutive")
def _unique(call: Call) -> Decomposition | None:
    x, is_consecutive = call.first, call.name == "unique_consecutive"
    # An index and a value's number must fit in one int64.
    if call.get("dim") is not None or not x.is_sharded(range(x.ndim)) or x.dtype.is_complex or prod(x.shape) >> 31:
        return None

    def unique(x: Tensor, *_: Any) -> tuple[Tensor, ...]:
        values, count = x.reshape(-1), x.numel()
        if not is_consecutive:
            values, origins = values.sort(stable=True)
        is_first = torch.ones_like(values, dtype=torch.bool)
        is_first[1:] = values[1:] != values[:-1]
        inverse = counts = x.new_empty(0, dtype=torch.int64)
        if call["return_inverse"]:
            inverse = is_first.cumsum(0) - 1
            if not is_consecutive:  # sorting by origin takes each number back, with no rank holding all of them
                inverse = (origins * count + inverse).sort().values % count
            inverse = inverse.view(x.shape)
        if call.get("return_counts"):
            counts = torch.ops.aten.constant_pad_nd(is_first.nonzero().squeeze(1), [0, 1], count).diff()
        return (values[is_first], inverse, counts)[: 2 if call.name == "_unique" else 3]

    return Decomposition(unique)
