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
    dim: int = 0

    def cut_strategies(self, call: Call, axes: Sequence[ResolvedPlacement], ranks: int) -> Iterator[Strategy]:
        if any(isinstance(axis, ResolvedShard) and axis.dim == self.dim for axis in axes):
            cuts = [
                axis if isinstance(axis, ResolvedShard) and axis.dim == self.dim
                else ResolvedShard(self.dim, Runs.balanced(x.shape[self.dim], ranks))
                for x, axis in zip(call.operands.values(), axes)
            ]  # fmt: skip
            yield Strategy(cuts, [ResolvedShard(self.dim, Runs.concat(cut.runs for cut in cuts))])
        yield from super().cut_strategies(call, axes, ranks)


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
    return Remap(lambda cut: ResolvedShard(cut.dim, cut.runs.flip()) if cut.dim in dims else cut)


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
    repeats, added = call["repeats"], len(call["repeats"]) - call.first.ndim
    if added < 0 or min(repeats, default=0) < 0:
        return None
    return Remap(lambda cut: ResolvedShard(cut.dim + added, cut.runs.tile(repeats[cut.dim + added])))


def _ends(runs: Runs, before: int, after: int) -> Runs:
    """Gives new indices at each end to the rank that holds that end."""
    first, last = (runs.period[0][0], runs.period[-1][0]) if runs.period else (0, 0)
    return Runs.of([(first, before), *runs.expanded(), (last, after)])


@rule("constant_pad_nd")
def _pad(call: Call) -> Remap | Decomposition | None:
    x, pad = call.first, call["pad"]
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
        whole = [size + sum(widths.get(dim, ())) for dim, size in enumerate(x.shape)]
        local = []
        for dim, (before, _) in widths.items():
            gained = shards.output_shape(whole)[dim] - shards.shape("self")[dim]
            ahead = min(before, gained) if not x.shape[dim] or shards.count_before("self", dim, 1) else 0
            local += [ahead, gained - ahead]
        return {"pad": local}

    return Remap(
        lambda cut: ResolvedShard(cut.dim, _ends(cut.runs, *widths.get(cut.dim, (0, 0)))),
        arguments=arguments,
        linear=(),
    )


@rule("slice_backward")
def _slice_backward(call: Call) -> Remap | Decomposition:
    grad, whole = call.first, call["input_sizes"]
    dim = grad.dim(call["dim"])
    start, stop, step = slice(call["start"], call["end"], call["step"]).indices(whole[dim])
    if step == 1:
        pad = [0, 0] * (grad.ndim - 1 - dim) + [start, whole[dim] - max(start, stop)]
        return Decomposition(lambda grad, *_: aten.constant_pad_nd(grad, pad))
    return Remap(
        lambda cut: None if cut.dim == dim else cut,
        commutes_with=("sum",),
        arguments=lambda shards: {"input_sizes": shards.output_shape(whole)},
    )


@decomposed("select_backward")
def _select_backward(grad: Tensor, sizes: Sequence[int], dim: int, index: int) -> Tensor:
    start = index % sizes[dim]
    return aten.slice_backward(grad.unsqueeze(dim % len(sizes)), sizes, dim, start, start + 1, 1)


@rule("slice_scatter select_scatter diagonal_scatter")
def _scatter_into_view(call: Call) -> Decomposition:
    view = getattr(aten, call.name.removesuffix("_scatter"))

    def scatter(x: Tensor, source: Tensor, *where: int) -> Tensor:
        part = view(result := x.clone(), *where)
        if part.shape != source.shape:
            raise RuntimeError(f"expected src to have shape {tuple(part.shape)}, not {tuple(source.shape)}")
        part.copy_(source)
        return result

    return Decomposition(scatter)


@rule("tril triu")
def _triangle(call: Call) -> Rule | None:
    rows = call.first.ndim - 2
    if rows < 0:
        return None

    def local(shards: LocalShards, args: Arguments) -> Tensor:
        x = args["self"]
        above = shards.indices("self", rows + 1, x.device) - shards.indices("self", rows, x.device)[:, None]
        dropped = above > call["diagonal"] if call.name == "tril" else above < call["diagonal"]
        return x.masked_fill_(dropped, 0) if call.written else x.masked_fill(dropped, 0)

    return rule_from("... i j -> ... i j", call, local=local)
