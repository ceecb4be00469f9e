"""Runs and layouts, against a plain list of each index's owner."""

from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from anyshard import Partial, Replicate, Shard
from anyshard.layout import (
    ResolvedShard,
    Runs,
    apportion,
    as_placements,
    from_local_shapes,
    intersect,
    local_positions,
    local_ranges,
    local_shape,
    resolve,
    seen_from,
)

periods = st.lists(st.tuples(st.integers(0, 2), st.integers(0, 4)), max_size=6)
any_runs = st.builds(Runs.of, periods, st.integers(0, 4))
small = st.integers(0, 4)


def owners(runs):
    return [rank for rank, length in runs.period for _ in range(length)] * runs.repeat


def from_owners(listed):
    return Runs.of((rank, 1) for rank in listed)


def indices(ranges):
    return [index for start, stop in ranges for index in range(start, stop)]


@given(periods, small)
def test_equal_owners_give_one_form(period, repeat):
    listed = [rank for rank, length in period for _ in range(length)] * repeat
    runs = Runs.of(period, repeat)
    assert owners(runs) == listed
    assert runs == from_owners(listed) and hash(runs) == hash(from_owners(listed))


@given(any_runs, st.integers(0, 3))
def test_what_a_rank_holds(runs, rank):
    mine = [index for index, owner in enumerate(owners(runs)) if owner == rank]
    assert (indices(runs.ranges(rank)), runs.local_size(rank), runs.size) == (mine, len(mine), len(owners(runs)))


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
        mine, outer = local_ranges(layout, 0, size, device), first.ranges(device[0])
        assert indices(mine) == [index for index, pair in enumerate(pairs) if pair == device]
        assert mine == intersect(outer, second.ranges(device[1]))
        assert local_shape(layout, (size,), device) == (pairs.count(device),)
        assert [indices(outer)[at] for at in indices(local_positions(mine, outer))] == indices(mine)
        assert owners(seen_from(layout[1], layout[:1], device).runs) == [b for a, b in pairs if a == device[0]]


def test_default_sizes_are_balanced_and_nested():
    assert as_placements(resolve([Shard(-1)], (2, 9), (4,)), (4,)) == (Shard(1, (3, 2, 2, 2)),)
    layout = resolve([Shard(0), Shard(0)], (7,), (2, 2))
    assert [local_ranges(layout, 0, 7, d) for d in product(range(2), repeat=2)] == [
        [(0, 2)],
        [(2, 4)],
        [(4, 6)],
        [(6, 7)],
    ]


@given(st.lists(small, min_size=6, max_size=6))
def test_local_shapes_join_in_rank_order(sizes):
    shape, layout = from_local_shapes([Shard(1), Shard(1)], [(2, size) for size in sizes], (2, 3))
    joined = [i for device in product(range(2), range(3)) for i in indices(local_ranges(layout, 1, shape[1], device))]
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


@given(st.integers(0, 300), st.lists(st.floats(0, 10), min_size=1, max_size=6).filter(any))
def test_apportion_is_within_one_of_the_exact_share(count, shares):
    parts = apportion(count, shares)
    assert sum(parts) == count
    assert all(abs(part - count * (share / sum(shares))) < 1 + 1e-9 for part, share in zip(parts, shares))
    assert not any(part for part, share in zip(parts, shares) if share == 0)
