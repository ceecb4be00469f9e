"""Copies that join, reverse, repeat or pad, and the gradients of views."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from anyshard.layout import REDUCTIONS, ResolvedPlacement, ResolvedShard, Runs
from anyshard.tensor.rules.call import Arguments, Call, Slot
from anyshard.tensor.rules.notation import rule_from
from anyshard.tensor.rules.ops.along import all_but
from anyshard.tensor.rules.registry import as_torch_decomposes, decomposed, rule
from anyshard.tensor.rules.sharding import KEEP_WHOLE, Decomposition, Label, Remap, Rule, Strategy
from anyshard.tensor.rules.solution import LocalShards

aten = torch.ops.aten


def _along_joined_dim(
    call: Call, dim: int, placements: dict[Slot, ResolvedPlacement], ranks: int
) -> Iterator[Strategy]:
    """Each rank joins its own shards, and the result's runs interleave."""
    given = {slot: each for slot, each in placements.items() if isinstance(each, ResolvedShard) and each.dim == dim}
    if given:
        shards = [
            given.get(slot) or ResolvedShard(dim, Runs.balanced(x.shape[dim], ranks))
            for slot, x in call.operands.items()
        ]
        yield Strategy(shards, [ResolvedShard(dim, Runs.concat(shard.runs for shard in shards))])


@rule("cat")
def _cat(call: Call) -> Rule | Decomposition:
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
    further = partial(_along_joined_dim, call, dim)
    return Rule(
        dict.fromkeys(call.operands, labels), [labels], further=further, linear=linear, commutes_with=REDUCTIONS
    )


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


@rule("diag_embed")
def _diagonal_matrices(call: Call) -> Rule:
    call.check_arguments()
    ndim = call.first.ndim + 1
    labels: list[Label] = list(range(ndim - 2))
    for dim in sorted([call["dim1"] % ndim, call["dim2"] % ndim]):
        labels.insert(dim, KEEP_WHOLE)
    return Rule({"self": range(ndim - 2)}, [labels])


@decomposed("diagonal_backward")
def _diagonal_backward(grad: Tensor, sizes: Sequence[int], offset: int, dim1: int, dim2: int) -> Tensor:
    result = torch.diag_embed(grad, offset, dim1, dim2)  # which is square
    pad = [width for dim in reversed(range(len(sizes))) for width in (0, sizes[dim] - result.shape[dim])]
    return aten.constant_pad_nd(result, pad)


@rule("unfold_backward")
def _unfold_backward(call: Call) -> Rule:
    sizes = call["input_sizes"]
    labels = all_but([call["dim"] % max(len(sizes), 1)], len(sizes))

    def arguments(shards: LocalShards) -> Arguments:
        local_sizes = shards.shape("grad_in")
        return {"input_sizes": [n if labels[dim] is KEEP_WHOLE else local_sizes[dim] for dim, n in enumerate(sizes)]}

    return Rule({"grad_in": labels}, [labels], arguments=arguments)


@rule("block_diag")
def _block_diagonal(call: Call) -> Decomposition | None:
    if any(x.ndim > 2 for x in call.operands.values()):
        return None

    def join(parts: Sequence[Tensor]) -> Tensor:
        blocks = [torch.atleast_2d(part) for part in parts]
        rows, before, after = [], 0, sum(block.shape[1] for block in blocks)
        for block in blocks:
            after -= block.shape[1]
            rows.append(aten.constant_pad_nd(block, [before, after]))
            before += block.shape[1]
        return torch.cat(rows)

    return Decomposition(join)


rule("_chunk_cat channel_shuffle")(as_torch_decomposes)
