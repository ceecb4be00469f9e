"""Runs and layouts, against a plain list of each index's owner."""

from itertools import pairwise, product
from math import prod

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard import Partial, Replicate, Shard
from anyshard.layout import (
    Indices,
    ResolvedShard,
    Runs,
    apportion,
    as_placements,
    from_local_shapes,
    local_indices,
    local_shape,
    positions_in,
    resolve,
    seen_from,
)
from anyshard.tensor.rules import as_indices, put_box, take, take_box

periods = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4)), max_size=6)
any_runs = st.builds(Runs.concat, st.lists(st.builds(Runs.of, periods, st.integers(0, 9)), max_size=3))
small = st.integers(0, 4)


def owners(runs):
    return [rank for rank, length in runs.expanded() for _ in range(length)]


def from_owners(listed):
    return Runs.of((rank, 1) for rank in listed)


def indices(some):
    return [index for start, stop in some.ranges() for index in range(start, stop)]


@given(periods, small)
def test_equal_owners_compare_equal(period, repeat):
    listed = [rank for rank, length in period for _ in range(length)] * repeat
    runs = Runs.of(period, repeat)
    assert owners(runs) == listed
    assert runs == from_owners(listed) and hash(runs) == hash(from_owners(listed))


@given(any_runs, st.integers(0, 3))
def test_what_a_rank_holds(runs, rank):
    mine = [index for index, owner in enumerate(owners(runs)) if owner == rank]
    assert (indices(runs.indices(rank)), runs.local_size(rank), runs.size) == (mine, len(mine), len(owners(runs)))


@given(any_runs, st.data(), st.integers(1, 5))
def test_slice(runs, data, step):
    start, stop = (data.draw(st.integers(0, runs.size)) for _ in range(2))
    assert runs.slice(start, stop, step) == from_owners(owners(runs)[start:stop:step])


@given(any_runs, any_runs, small)
def test_rearranging(a, b, times):
    assert a.flip() == from_owners(owners(a)[::-1])
    assert Runs.concat([a, b]) == from_owners(owners(a) + owners(b))
    assert a.tile(times) == from_owners(owners(a) * times)
    assert a.scale(times) == from_owners(rank for rank in owners(a) for _ in range(times))


@given(any_runs.filter(lambda runs: runs.size), st.integers(1, 3))
def test_factor_finds_exactly_the_cuts_that_exist(base, stretch):
    runs = base.scale(stretch)
    listed = owners(runs)
    for outer, inner in product(range(1, 9), repeat=2):
        if len(listed) % (outer * inner) == 0:
            size = len(listed) // (outer * inner)
            middle = listed[: size * inner : inner]
            fits = [rank for rank in middle for _ in range(inner)] * outer == listed
            assert runs.factor(outer, size, inner) == (from_owners(middle) if fits else None)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 2)), max_size=20))
def test_two_axes_on_one_dim_hold_the_intersection(pairs):
    first, second = (from_owners(pair[axis] for pair in pairs) for axis in range(2))
    layout, size = (ResolvedShard(0, first), ResolvedShard(0, second)), len(pairs)
    assert resolve(as_placements(layout, (3, 3)), (size,), (3, 3)) == layout
    for device in product(range(3), repeat=2):
        mine, outer = local_indices(layout, 0, size, device), first.indices(device[0])
        assert indices(mine) == [index for index, pair in enumerate(pairs) if pair == device]
        assert local_shape(layout, (size,), device) == (pairs.count(device),)
        assert [indices(outer)[at] for at in indices(positions_in(outer, mine))] == indices(mine)
        assert owners(seen_from(layout[1], layout[:1], device).runs) == [b for a, b in pairs if a == device[0]]


@given(any_runs, any_runs)
@settings(max_examples=300)
def test_periodic_sets_combine_as_plain_ones_do(a, b):
    size = min(a.size, b.size)
    a, b = a.slice(0, size), b.slice(b.size - size, b.size)
    assert (a == b) == (owners(a) == owners(b))
    ours, theirs = a.indices(0), b.by_rank()[1]
    common = [index for index in indices(ours) if owners(b)[index] == 1]
    assert indices(ours & theirs) == common and (ours & theirs).total == len(common)
    assert [indices(ours)[at] for at in indices(positions_in(ours, theirs))] == common
    assert owners(b.within(ours)) == [owners(b)[index] for index in indices(ours)]
    assert ours.count_below(size // 2) == owners(a)[: size // 2].count(0)

    x = torch.arange(2 * size).view(2, size)
    assert take(x, 1, ours).equal(x[:, indices(ours)]) and as_indices(ours, x.device).tolist() == indices(ours)
    written = torch.zeros(size, size, dtype=torch.int64)
    put_box(written, [ours, theirs], torch.ones(ours.total, theirs.total, dtype=torch.int64))
    assert written.sum() == take_box(written, [ours, theirs]).sum() == ours.total * theirs.total


def test_a_long_period_is_never_written_out():
    flat = Runs.from_sizes([3, 1]).tile(10**12)
    later, earlier = flat.slice(1, flat.size), flat.slice(0, flat.size - 1)
    assert later != earlier and Runs.concat([flat.slice(0, 1), later]) == flat
    assert later.within(earlier.indices(1)).sizes(2) == (10**12 - 1, 0)
    assert Runs.concat([later, flat.flip()]).slice(0, flat.size, 3).size == (4 * 10**12 + 2) // 3
    assert (flat.indices(1) & Indices.of_slice(0, flat.size // 2)).total == 10**12 // 2
    assert flat.factor(10**12, 4, 1) == Runs.from_sizes([3, 1])


def test_default_sizes_are_balanced_and_nested():
    assert as_placements(resolve([Shard(-1)], (2, 9), (4,)), (4,)) == (Shard(1, (3, 2, 2, 2)),)
    layout = resolve([Shard(0), Shard(0)], (7,), (2, 2))
    assert [local_indices(layout, 0, 7, d).ranges() for d in product(range(2), repeat=2)] == [
        [(0, 2)],
        [(2, 4)],
        [(4, 6)],
        [(6, 7)],
    ]


@given(st.lists(small, min_size=6, max_size=6))
def test_local_shapes_join_in_rank_order(sizes):
    shape, layout = from_local_shapes([Shard(1), Shard(1)], [(2, size) for size in sizes], (2, 3))
    joined = [i for device in product(range(2), range(3)) for i in indices(local_indices(layout, 1, shape[1], device))]
    assert shape == (2, sum(sizes)) and joined == list(range(sum(sizes)))


@pytest.mark.parametrize(
    ("placements", "message"),
    [
        ([Shard(0, (3, 3)), Replicate()], "add up to 6"),
        ([Shard(0, (6, -1)), Replicate()], "negative"),
        ([Shard(0, (5,)), Replicate()], "one size for each"),
        ([Shard(1), Replicate()], "does not have"),
        ([Shard(0)], "one placement for each axis"),
        ([Partial("sum"), Partial("max")], "no defined order"),
    ],
)
def test_bad_placements(placements, message):
    with pytest.raises(ValueError, match=message):
        resolve(placements, (5,), (2, 2))


@pytest.mark.parametrize(
    "arguments", [(0.0,), ("0",), (None,), (0, 3), (0, "12"), (0, [1.5]), (0, {1, 2}), (0, {1: 2})]
)
def test_a_shard_takes_only_integers_in_order(arguments):
    with pytest.raises(TypeError, match="Shard takes an int and a list of ints"):
        Shard(*arguments)


@st.composite
def placements_and_shapes(draw):
    """Placements that are often valid, and otherwise nearly so, with a tensor's shape and a mesh's."""
    shape = tuple(draw(st.lists(st.integers(0, 7), max_size=3)))
    mesh_shape = tuple(draw(st.lists(st.integers(1, 3), min_size=1, max_size=3)))
    junk = [None, 0, "Shard(0)", Shard, [Shard(0)], Shard(3), Shard(0, ()), Shard(0, (-1, 2)), Shard(0, (2**70,))]
    placements = []
    for ranks in mesh_shape:
        choices = [Replicate(), Partial(), Partial("max")]
        for dim in range(-len(shape), len(shape)):
            cuts = sorted(draw(st.integers(0, shape[dim])) for _ in range(ranks - 1))
            choices += [Shard(dim), Shard(dim, [b - a for a, b in pairwise([0, *cuts, shape[dim]])])]
        placements.append(draw(st.sampled_from(choices)))
    if draw(st.integers(0, 3)) == 3:
        at = draw(st.integers(0, len(placements)))
        placements[at : at + 1] = draw(st.lists(st.sampled_from(junk), max_size=1))
    return placements, shape, mesh_shape


@given(placements_and_shapes())
def test_any_placements_are_refused_or_give_each_element_to_one_shard(case):
    placements, shape, mesh_shape = case
    try:
        layout = resolve(placements, shape, mesh_shape)
    except (TypeError, ValueError) as error:
        assert any(repr(each) in str(error) for each in [placements, *placements])
        return
    coordinates = list(product(*map(range, mesh_shape)))
    holders = torch.zeros(shape)
    for coordinate in coordinates:
        selection = [local_indices(layout, dim, size, coordinate) for dim, size in enumerate(shape)]
        put_box(holders, selection, take_box(holders, selection) + 1)
    assert holders.eq(prod(ranks for p, ranks in zip(placements, mesh_shape) if not isinstance(p, Shard))).all()

    stated, local_shapes = as_placements(layout, mesh_shape), [local_shape(layout, shape, at) for at in coordinates]
    assert resolve(stated, shape, mesh_shape) == layout
    assert from_local_shapes(stated, local_shapes, mesh_shape) == (shape, layout)


@given(placements_and_shapes(), st.data())
def test_any_local_shapes_are_refused_or_kept(case, data):
    placements, shape, mesh_shape = case
    coordinates = list(product(*map(range, mesh_shape)))
    try:
        local_shapes = [local_shape(resolve(placements, shape, mesh_shape), shape, at) for at in coordinates]
    except (TypeError, ValueError):
        local_shapes = [shape] * len(coordinates)
    if data.draw(st.booleans()):
        local_shapes[-1] = data.draw(st.tuples(*[small] * len(shape)) | st.just((*shape, 1)))
    try:
        joined_shape, layout = from_local_shapes(placements, local_shapes, mesh_shape)
    except (TypeError, ValueError) as error:
        assert any(repr(each) in str(error) for each in [placements, *placements])
    else:
        assert [local_shape(layout, joined_shape, at) for at in coordinates] == local_shapes


@given(st.integers(0, 300), st.lists(st.floats(0, 10), min_size=1, max_size=6).filter(any))
def test_apportion_is_within_one_of_the_exact_share(count, shares):
    parts = apportion(count, shares)
    assert sum(parts) == count
    assert all(abs(part - count * (share / sum(shares))) < 1 + 1e-9 for part, share in zip(parts, shares))
    assert not any(part for part, share in zip(parts, shares) if share == 0)
