"""Copies that join, reverse, repeat or pad, and the gradients of views."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from anyshard.layout import REDUCTIONS, ResolvedPlacement, ResolvedShard, Runs
from anyshard.rules.call import Arguments, Call
from anyshard.rules.notation import rule_from
from anyshard.rules.ops.along import all_but
from anyshard.rules.registry import decomposed, rule
from anyshard.rules.sharding import Decomposition, Remap, Rule, Strategy
from anyshard.rules.solution import LocalShards

aten = torch.ops.aten


@dataclass
class _Cat(Rule):
    """Can also shard the dim that is joined: each rank joins its own shards, and the result's runs interleave."""

    dim: int = 0

    def shard_strategies(self, call: Call, placements: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        if any(isinstance(placement, ResolvedShard) and placement.dim == self.dim for placement in placements):
            shards = []
            for operand, placement in zip(call.operands.values(), placements):
                if isinstance(placement, ResolvedShard) and placement.dim == self.dim:
                    shards.append(placement)
                else:
                    shards.append(ResolvedShard(self.dim, Runs.balanced(operand.shape[self.dim], ranks)))
            yield Strategy(shards, [ResolvedShard(self.dim, Runs.concat(shard.runs for shard in shards))])
        yield from super().shard_strategies(call, placements, ranks)


@rule("cat")
def _cat(call: Call) -> Rule | Decomposition | None:
    parts = call["tensors"]
    ndim = max(part.ndim for part in parts)
    if ndim > 1 and any(part.shape == (0,) for part in parts):  # torch skips these, but for their dtype
        return Decomposition(_cat_without_placeholders)
    if ndim == 0 or any(part.ndim != ndim for part in parts):
        raise RuntimeError(f"cannot concatenate tensors of shapes {[part.shape for part in parts]}")
    dim = parts[0].dim(call["dim"])
    if len({part.shape[:dim] + part.shape[dim + 1 :] for part in parts}) > 1:
        raise RuntimeError(f"Sizes of tensors must match except in dimension {dim}: {[p.shape for p in parts]}")
    labels = all_but([dim], ndim)
    linear = ("tensors",) if len({part.dtype for part in parts}) == 1 else ()
    return _Cat(dict.fromkeys(call.operands, labels), [labels], dim=dim, linear=linear, commutes_with=REDUCTIONS)


def _cat_without_placeholders(parts: Sequence[Tensor], dim: int) -> Tensor:
    result = torch.cat([part for part in parts if part.shape != (0,)], dim)
    for part in parts:
        result = result.to(torch.promote_types(result.dtype, part.dtype))
    return result


@decomposed("stack")
def _stack(parts: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat([part.unsqueeze(dim) for part in parts], dim)


@rule("flip")
def _flip(call: Call) -> Remap:
    dims = call.first.dims(call["dims"]) if call["dims"] else []
    return Remap(lambda shard: ResolvedShard(shard.dim, shard.runs.flip()) if shard.dim in dims else shard)


@decomposed("roll")
def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    if not dims and len(shifts) == 1:
        return x.reshape(-1).roll(shifts, 0).view(x.shape)
    if not shifts or len(shifts) != len(dims):
        raise RuntimeError(f"roll needs one shift for each dim, not {shifts} for {dims}")
    for shift, dim in zip(shifts, dims):
        tail = shift % max(x.size(dim), 1)
        x = torch.cat(x.split_with_sizes([x.size(dim) - tail, tail], dim)[::-1], dim)
    return x


@rule("rot90")
def _rotate(call: Call) -> Decomposition | None:
    if len(call["dims"]) != 2 or len(call.first.dims(call["dims"])) != 2:
        return None

    def rotate(x: Tensor, turns: int, dims: Sequence[int]) -> Tensor:
        for _ in range(turns % 4):
            x = x.flip(dims[1]).transpose(*dims)
        return x if turns % 4 else x.clone()

    return Decomposition(rotate)


@rule("repeat")
def _repeat(call: Call) -> Remap | None:
    repeats = call["repeats"]
    added = len(repeats) - call.first.ndim
    if added < 0 or min(repeats, default=0) < 0:
        return None
    return Remap(lambda shard: ResolvedShard(shard.dim + added, shard.runs.tile(repeats[shard.dim + added])))


def _padded_runs(runs: Runs, before: int, after: int) -> Runs:
    """Gives new indices at each end to the rank that holds that end."""
    first, last = (runs.owner_of(0), runs.owner_of(runs.size - 1)) if runs.size else (0, 0)
    return Runs.concat([Runs.of([(first, before)]), runs, Runs.of([(last, after)])])


@rule("constant_pad_nd")
def _pad(call: Call) -> Remap | Decomposition | None:
    x = call.first
    pad = call["pad"]
    if len(pad) % 2 or len(pad) > 2 * x.ndim:
        return None
    widths = {x.ndim - 1 - i: (pad[2 * i], pad[2 * i + 1]) for i in range(len(pad) // 2)}
    if any(x.shape[dim] + min(before, 0) + min(after, 0) < 0 for dim, (before, after) in widths.items()):
        return None
    if min(pad, default=0) < 0:

        def crop_first(x: Tensor, pad: Sequence[int], value: float) -> Tensor:
            for dim, (before, after) in widths.items():
                x = aten.slice(x, dim, max(-before, 0), x.shape[dim] + min(after, 0))
            return aten.constant_pad_nd(x, [max(width, 0) for width in pad], value)

        return Decomposition(crop_first)

    def arguments(shards: LocalShards) -> Arguments:
        padded_shape = [size + sum(widths.get(dim, ())) for dim, size in enumerate(x.shape)]
        local_pad = []
        for dim, (before, _) in widths.items():
            gained = shards.output_shape(padded_shape)[dim] - shards.shape("self")[dim]
            holds_start = x.shape[dim] == 0 or shards.count_before("self", dim, 1) > 0
            local_before = min(before, gained) if holds_start else 0
            local_pad += [local_before, gained - local_before]
        return {"pad": local_pad}

    return Remap(
        lambda shard: ResolvedShard(shard.dim, _padded_runs(shard.runs, *widths.get(shard.dim, (0, 0)))),
        arguments=arguments,
        linear=(),
    )


@rule("slice_backward")
def _slice_backward(call: Call) -> Decomposition:
    sizes = call["input_sizes"]
    dim = call.first.dim(call["dim"])
    start, _, step = slice(call["start"], call["end"], call["step"]).indices(sizes[dim])
    inner_pad = [0, 0] * (call.first.ndim - 1 - dim)

    def spread(grad: Tensor, *_: object) -> Tensor:
        if step > 1:  # each element gets the zeros that follow it
            gaps = min(step, sizes[dim] or 1) - 1
            grad = aten.constant_pad_nd(grad.unsqueeze(dim + 1), [*inner_pad, 0, gaps]).flatten(dim, dim + 1)
        return aten.constant_pad_nd(grad, [*inner_pad, start, sizes[dim] - start - grad.shape[dim]])

    return Decomposition(spread)


@decomposed("select_backward")
def _select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Tensor:
    start = index % sizes[dim]
    return aten.slice_backward(grad.unsqueeze(dim % len(sizes)), sizes, dim, start, start + 1, 1)


@rule("slice_scatter select_scatter diagonal_scatter")
def _scatter_into_view(call: Call) -> Decomposition:
    view = getattr(aten, call.name.removesuffix("_scatter"))

    def scatter(x: Tensor, source: Tensor, *where: int) -> Tensor:
        result = x.clone()
        part = view(result, *where)
        if part.shape != source.shape:
            raise RuntimeError(f"expected src to have shape {tuple(part.shape)}, not {tuple(source.shape)}")
        part.copy_(source)
        return result

    return Decomposition(scatter)


@rule("tril triu")
def _triangle(call: Call) -> Rule | None:
    row_dim = call.first.ndim - 2
    if row_dim < 0:
        return None

    def local(shards: LocalShards, args: Arguments) -> Tensor:
        x = args["self"]
        columns = shards.indices("self", row_dim + 1, x.device)
        rows = shards.indices("self", row_dim, x.device)
        above = columns - rows[:, None]  # how far each element is above the main diagonal
        dropped = above > call["diagonal"] if call.name == "tril" else above < call["diagonal"]
        return x.masked_fill_(dropped, 0) if call.written else x.masked_fill(dropped, 0)

    return rule_from("... i j -> ... i j", call, local=local)
