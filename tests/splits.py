"""Seeded awkward splits."""

import torch

import anyshard as ash
from anyshard.layout import ResolvedShard, Runs, as_placements


def ragged_sizes(rng, size, ranks):
    """Uneven sizes, about half of the time with an empty shard."""
    edges = sorted(rng.randint(0, size) for _ in range(ranks - 1))
    sizes = [stop - start for start, stop in zip([0, *edges], [*edges, size])]
    if ranks > 1 and rng.random() < 0.5:
        giver, taker = rng.sample(range(ranks), 2)
        sizes[taker], sizes[giver] = sizes[taker] + sizes[giver], 0
    return sizes


def awkward_runs(rng, size, ranks):
    if rng.random() < 0.6:
        return Runs.from_sizes(ragged_sizes(rng, size, ranks))
    return Runs.of((rng.randrange(ranks), n) for n in ragged_sizes(rng, size, 6))


def awkward_placements(rng, shape, mesh_shape, pending=True):
    layout = []
    for ranks in mesh_shape:
        choice = rng.random()
        if shape and choice < 0.7:
            dim = rng.randrange(len(shape))
            layout.append(ResolvedShard(dim, awkward_runs(rng, shape[dim], ranks)))
        else:
            layout.append(ash.Partial() if pending and choice > 0.88 else ash.Replicate())
    return list(as_placements(tuple(layout), mesh_shape))


def addends(x, op, ranks):
    """Unequal parts that reduce to exactly `x`."""
    owner = torch.arange(x.numel()).view(x.shape) % ranks
    if op in ("sum", "prod"):
        return [torch.where(owner == rank, x, torch.full_like(x, op == "prod")) for rank in range(ranks)]
    other = x.min() if op == "max" and x.numel() else x.max() if x.numel() else x
    return [torch.where(owner == rank, x, other) for rank in range(ranks)]


def awkwardly(rng, x, mesh):
    """`x` in a random layout, with unequal addends where a sum is pending."""
    placements = awkward_placements(rng, x.shape, mesh.shape)
    part = x.detach()
    for placement, ranks, rank in zip(placements, mesh.shape, mesh.get_coordinate()):
        if isinstance(placement, ash.Partial):
            part = addends(part, "sum", ranks)[rank]
    whole = [ash.Replicate() if isinstance(p, ash.Partial) else p for p in placements]
    local = ash.distribute(part, mesh, whole, src=None).to_local()
    return ash.ShardedTensor.from_local(local, mesh, placements).requires_grad_(x.requires_grad)
