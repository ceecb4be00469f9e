"""Sorts a sharded dim, or finds its largest elements.

A line is the elements along that dim at one index of the others.
"""

from itertools import accumulate

import torch
from torch import Tensor

from anyshard.tensor.rules.call import Arguments
from anyshard.tensor.rules.solution import LocalShards, Peers

EXCHANGE = "sorted"
_INT64 = torch.iinfo(torch.int64)
_DIGIT_BITS = 4


def sort(shards: LocalShards, args: Arguments) -> tuple[Tensor, Tensor]:
    """The ranks find where each sorted line must be cut, and then send each element straight to its place.

    Shards must be in rank order, and the result has the same ones. The sort is stable.
    """
    call = shards.call
    if EXCHANGE not in shards.solution.exchanges:
        return call.op(**args)
    axis, dim = shards.solution.exchanges[EXCHANGE], call.first.dim(call["dim"])
    peers, lines = shards.peers[axis], _as_lines(args["self"], dim)
    sizes = shards.runs("self", axis).sizes(peers.size)
    edges = [0, *accumulate(sizes)]
    keys, order = _sort_keys(lines, call["descending"]).sort(stable=True)
    cuts = _cuts(keys, keys.new_tensor(edges), peers)
    counts = _stacked(cuts.diff(), peers)  # by sender, line and receiver

    positions = torch.arange(lines.shape[1], device=lines.device).repeat(len(lines), 1)
    by_receiver = torch.searchsorted(cuts, positions, right=True).flatten().argsort(stable=True)
    arriving = counts[:, :, peers.rank]
    sent, received = counts[peers.rank].sum(0).tolist(), arriving.sum(1).tolist()
    line_numbers = torch.arange(len(lines), device=lines.device).repeat(peers.size)
    by_line = line_numbers.repeat_interleave(arriving.flatten()).argsort(stable=True)
    values, indices = (
        peers.all_to_all(each.flatten()[by_receiver], sent, received)[by_line].view(lines.shape)
        for each in (lines.gather(1, order), order + edges[peers.rank])
    )
    values, order = values.sort(stable=True, descending=call["descending"])
    return _from_lines(values, args["self"], dim), _from_lines(indices.gather(1, order), args["self"], dim)


def _cuts(keys: Tensor, edges: Tensor, peers: Peers) -> Tensor:
    """For each line of sorted keys, how many of this rank's come before each of these positions of the whole."""
    # The key at each position is the largest that no more keys are below. It is found a digit at a time.
    found = keys.new_full((len(keys), len(edges)), _INT64.min)
    digits = torch.arange(1, 1 << _DIGIT_BITS, device=keys.device)
    for shift in reversed(range(0, _INT64.bits, _DIGIT_BITS)):
        candidates = found[..., None] + (digits << shift)
        below = torch.searchsorted(keys, candidates.flatten(1)).view(candidates.shape)
        peers.all_reduce(below)
        found += (below <= edges[:, None]).sum(-1) << shift
    below = torch.searchsorted(keys, found)
    ties = torch.searchsorted(keys, found, right=True) - below
    all_below, all_ties = _stacked(torch.stack([below, ties]), peers).unbind(1)
    ties_left = edges - all_below.sum(0) - all_ties[: peers.rank].sum(0)  # after earlier ranks have given theirs
    return below + ties_left.clamp(min=0).minimum(ties)


def top(shards: LocalShards, args: Arguments) -> tuple[Tensor, Tensor]:
    """Every rank offers its own best k, and chooses among all the offers. Of equal elements, the first wins."""
    call = shards.call
    if EXCHANGE not in shards.solution.exchanges:
        return call.op(**args)
    axis, dim, k = shards.solution.exchanges[EXCHANGE], call.first.dim(call["dim"]), call["k"]
    peers, lines = shards.peers[axis], _as_lines(args["self"], dim)
    offers = [min(k, size) for size in shards.runs("self", axis).sizes(peers.size)]
    own = _first_positions(_sort_keys(lines, call["largest"]), offers[peers.rank])
    values, indices = (
        peers.all_gather(each.T, [count * len(lines) for count in offers]).view(sum(offers), len(lines)).T
        for each in (lines.gather(1, own), shards.indices("self", dim, lines.device)[own])
    )
    indices, by_index = indices.sort()
    values, order = values.gather(1, by_index).sort(stable=True, descending=call["largest"])
    values, indices = values[:, :k], indices.gather(1, order[:, :k])
    return _from_lines(values, args["self"], dim), _from_lines(indices, args["self"], dim)


def _first_positions(keys: Tensor, count: int) -> Tensor:
    """The positions that a stable sort of each line would put first, in ascending order. It is quicker than sorting."""
    if not count:
        return keys[:, :0]
    last = keys.topk(count, largest=False).values[:, -1:]
    is_before, is_tied = keys < last, keys == last
    is_chosen = is_before | (is_tied & (is_tied.cumsum(1) <= count - is_before.sum(1, keepdim=True)))
    return is_chosen.nonzero()[:, 1].view(len(keys), count)


def _sort_keys(values: Tensor, is_descending: bool) -> Tensor:
    """Integers that ascend in the order in which torch sorts the values: NaN is the largest, and -0 equals 0."""
    if values.is_floating_point():
        bits = values.abs().double().view(torch.int64)
        keys = torch.where(values < 0, -bits, bits).masked_fill(values.isnan(), _INT64.max)
    else:
        keys = values.view(torch.int64) ^ _INT64.min if values.dtype is torch.uint64 else values.long()
    return ~keys if is_descending else keys


def _stacked(tensor: Tensor, peers: Peers) -> Tensor:
    return peers.all_gather(tensor, [tensor.numel()] * peers.size).view(peers.size, *tensor.shape)


def _as_lines(x: Tensor, dim: int) -> Tensor:
    x = x.movedim(dim, -1)
    return x.reshape(x.shape[:-1].numel(), x.shape[-1]).contiguous()


def _from_lines(lines: Tensor, like: Tensor, dim: int) -> Tensor:
    return lines.reshape(*like.movedim(dim, -1).shape[:-1], lines.shape[1]).movedim(-1, dim)
