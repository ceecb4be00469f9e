"""Runs a convolution, a pooling or a resampling whose spatial dims are sharded.

A rank fetches the rows next to its own that its outputs read: its halo. The backward pass sends the halo's gradient
back to the ranks that own those rows.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard.layout import REPLICATE, Partial, ResolvedPlacement, ResolvedShard, Runs, Shape
from anyshard.tensor.rules.call import Arguments, Call, Slot
from anyshard.tensor.rules.exchanges.windows import Geometry, Window, geometry_of
from anyshard.tensor.rules.sharding import Rule, Strategy
from anyshard.tensor.rules.solution import LocalShards, Peers

_LIKE_OUTPUT = ("grad_output", "indices")


def with_halos(rule: Rule, call: Call, dims: int) -> Rule:
    """Lets a rule shard the last `dims` dims too, wherever windows can follow the op."""
    first_dim = call.first.ndim - dims
    has_windows = call.name.lstrip("_").startswith(("convolution", "avg_pool", "max_pool", "upsample"))
    if (
        not has_windows
        or first_dim < 0
        or not any(x.is_sharded(range(first_dim, x.ndim)) for x in call.operands.values())
    ):
        return rule
    halos = _Halos(rule, call, first_dim)
    return dataclasses.replace(rule, further=halos.strategies, local=halos.run)


class _ShardedDim(NamedTuple):
    """One sharded dim, as one rank sees it."""

    dim: int
    peers: Peers
    held: list[range]  # each rank's inputs
    needed: list[range]  # the inputs that each rank's outputs read
    window: Window  # a rank with no outputs runs the kernel too, on zeros
    own_outputs: range


class _Halos:
    def __init__(self, rule: Rule, call: Call, first_dim: int) -> None:
        self._call, self._kernel = call, rule.local
        self._is_backward = "grad_output" in call.operands
        self._input = next((name for name in ("input", "self") if name in call.operands), None)
        self._input_shape: Shape = call[self._input].shape if self._input else tuple(call["input_size"])
        result = call["grad_output"] if self._is_backward else call.on_meta
        self._output_shape: Shape = tuple((result[0] if isinstance(result, tuple) else result).shape)
        self._spatial_dims = range(first_dim, len(self._input_shape))

    def _geometry(self, dim: int) -> Geometry | None:
        if dim not in self._spatial_dims or 0 in (*self._input_shape, *self._output_shape):
            return None
        return geometry_of(self._call, dim - self._spatial_dims.start, self._input_shape[dim], self._output_shape[dim])

    def strategies(self, placements: dict[Slot, ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        shard = placements[self._input or "grad_output"]
        if not isinstance(shard, ResolvedShard) or self._geometry(shard.dim) is None:
            return
        inputs, outputs = (
            ResolvedShard(shard.dim, _in_proportion(shard.runs, shape[shard.dim]))
            for shape in (self._input_shape, self._output_shape)
        )
        wanted = [
            inputs if slot == self._input else outputs if slot in _LIKE_OUTPUT else REPLICATE for slot in placements
        ]
        yield Strategy(wanted, [inputs, Partial()] if self._is_backward else [outputs], exchange=shard.dim)

    def _cut(self, shards: LocalShards, dim: int, axis: int) -> _ShardedDim:
        peers, geometry, size = shards.peers[axis], self._geometry(dim), self._input_shape[dim]
        assert geometry is not None
        result = shards.solution.output(0)[axis]
        assert isinstance(result, ResolvedShard)
        if self._is_backward:
            input_runs, output_runs = result.runs, shards.runs("grad_output", axis)
        else:
            input_runs, output_runs = shards.runs(self._input or "", axis), result.runs
        outputs = _spans(output_runs, peers.size)
        needed = [geometry.window(own, size).inputs if own else range(0) for own in outputs]
        own = outputs[peers.rank]
        return _ShardedDim(
            dim, peers, _spans(input_runs, peers.size), needed, geometry.window(own or range(1), size), own
        )

    def run(self, shards: LocalShards, args: Arguments) -> Any:
        cuts = [self._cut(shards, dim, axis) for dim, axis in shards.solution.exchanges.items()]
        args = dict(args)
        for cut in cuts:
            self._widen(args, cut)
        window_shape, window_start = list(self._input_shape), [0] * len(self._input_shape)
        for cut in cuts:
            window_shape[cut.dim], window_start[cut.dim] = len(cut.window.inputs), cut.window.inputs.start
        if cuts and "indices" in args:
            moved = self._reindexed(args["indices"], self._input_shape, window_shape, [-at for at in window_start])
            args["indices"] = moved.clamp(0, prod(window_shape[self._spatial_dims.start :]) - 1)

        result = self._kernel(shards, args) if self._kernel else self._call.op(**args)
        if not cuts:
            return result
        results = [result] if isinstance(result, Tensor) else list(result)
        if self._is_backward:
            for cut in reversed(cuts):
                results[0] = None if results[0] is None else _return_halo(results[0], cut)
        else:
            for cut in cuts:
                results = [each.narrow(cut.dim, _cropped(cut), len(cut.own_outputs)) for each in results]
            results[1:] = [self._reindexed(each, window_shape, self._input_shape, window_start) for each in results[1:]]
        return results[0] if isinstance(result, Tensor) else tuple(results)

    def _widen(self, args: Arguments, cut: _ShardedDim) -> None:
        """Changes the arguments from this rank's shards to its window."""
        dim = cut.dim
        if self._input:
            args[self._input] = _fetch_halo(args[self._input], cut)
        for name in _LIKE_OUTPUT:
            if name in args:
                own = args[name]
                args[name] = own.new_zeros(_resized(own.shape, dim, len(cut.window.outputs)))
                args[name].narrow(dim, _cropped(cut), len(cut.own_outputs)).copy_(own)
        if "output_size" in args:
            args["output_size"] = _resized(args["output_size"], dim - self._spatial_dims.start, len(cut.window.outputs))
        if "input_size" in args:
            args["input_size"] = _resized(args["input_size"], dim, len(cut.window.inputs))

    def _reindexed(self, indices: Tensor, old: Sequence[int], new: Sequence[int], shift: Sequence[int]) -> Tensor:
        """Converts max pooling's flat positions in the spatial dims of one shape to those in another."""
        result, step = torch.zeros_like(indices), 1
        for dim in reversed(self._spatial_dims):
            result += (indices % old[dim] + shift[dim]) * step
            indices, step = indices // old[dim], step * new[dim]
        return result


def _in_proportion(runs: Runs, size: int) -> Runs:
    """One run for each rank, of about the same share of another size."""
    edges = [-(-edge * size // runs.size) for edge in accumulate(runs.local_sizes.values(), initial=0)]
    return Runs.of(zip(runs.local_sizes, (stop - start for start, stop in pairwise(edges))))


def _spans(runs: Runs, ranks: int) -> list[range]:
    by_rank = runs.by_rank()
    return [by_rank[rank].span for rank in range(ranks)]


def _cropped(cut: _ShardedDim) -> int:
    """How many of the window's outputs come before this rank's own."""
    return cut.own_outputs.start - cut.window.outputs.start if cut.own_outputs else 0


def _resized(shape: Sequence[int], dim: int, size: int) -> list[int]:
    return [*shape[:dim], size, *shape[dim + 1 :]]


def _fetch_halo(own: Tensor, cut: _ShardedDim) -> Tensor:
    window = own.new_zeros(_resized(own.shape, cut.dim, len(cut.window.inputs)))
    _add_across(own, cut.held, window, cut.needed, cut)
    return window


def _return_halo(window: Tensor, cut: _ShardedDim) -> Tensor:
    own = window.new_zeros(_resized(window.shape, cut.dim, len(cut.held[cut.peers.rank])))
    _add_across(window, cut.needed, own, cut.held, cut)
    return own


def _add_across(source: Tensor, sources: list[range], target: Tensor, targets: list[range], cut: _ShardedDim) -> None:
    """Adds each row of every rank's `source` to that row of every `target`. The lists say which rows those have."""
    rank = cut.peers.rank

    def rows(tensor: Tensor, own: range, other: range) -> Tensor:
        common = range(max(own.start, other.start), min(own.stop, other.stop))
        return tensor.narrow(cut.dim, common.start - own.start if common else 0, len(common))

    rows(target, targets[rank], sources[rank]).copy_(rows(source, sources[rank], targets[rank]))
    if all(
        not needed or held.start <= needed.start < needed.stop <= held.stop
        for held, needed in zip(cut.held, cut.needed)
    ):
        return
    sent = [rows(source, sources[rank], range(0) if to == rank else each).flatten() for to, each in enumerate(targets)]
    places = [rows(target, targets[rank], range(0) if by == rank else each) for by, each in enumerate(sources)]
    counts = [place.numel() for place in places]
    arrived = cut.peers.all_to_all(torch.cat(sent), [len(part) for part in sent], counts)
    for place, part in zip(places, arrived.split(counts)):
        place += part.view(place.shape)
