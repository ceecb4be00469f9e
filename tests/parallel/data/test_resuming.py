import copy
import itertools
import pickle

import pytest
import torch
from torch.utils.data import DataLoader

import anyshard as ash
from tests.paths import DATA
from tests.ranks import on


def epoch(shares, batch_size, state, steps, workers=0):
    """Returns this rank's batches, and the state after them. With a `batch_size` of 2, it is each rank's own."""
    mesh = ash.init()
    sampler = ash.ShardSampler(range(23), mesh, shares, batch_size=None if batch_size == 2 else batch_size)
    options = {"sampler": sampler, "batch_size": 2} if batch_size == 2 else {"batch_sampler": sampler}
    loader = ash.lockstep(DataLoader(range(23), num_workers=workers, **options), mesh)
    if state:
        loader.load_state_dict(state)
        assert sampler.epoch == 4
    sampler.set_epoch(4)
    batches = [[] if batch is None else batch.tolist() for _, batch in zip(range(steps), loader)]
    state = copy.deepcopy(loader.state_dict())
    assert len(list(loader)) == len(loader)  # only one epoch is resumed
    return batches, state


def joined(results):
    steps = [[sample for part in step for sample in part] for step in zip(*(batches for batches, _ in results))]
    assert all(state == results[0][1] for _, state in results)
    return steps, results[0][1]


@pytest.mark.parametrize("batch_size", [2, 5, 1])
def test_an_epoch_is_resumed_on_other_ranks(batch_size, on_ranks):
    first, state = joined(on_ranks(2, epoch, (3, 1), batch_size, None, 2, 1))
    second, state = joined(on_ranks(3, epoch, (1, 0, 2), batch_size, state, 1))
    third, state = joined(on_ranks(2, epoch, None, batch_size, state, 99))
    steps = first + second + third
    assert sorted(sample for step in steps for sample in step) == list(range(23))
    assert joined(on_ranks(3, epoch, None, batch_size, state, 99))[0] == []
    if batch_size != 2:
        assert steps == joined(on_ranks(3, epoch, None, batch_size, None, 99))[0]


@on(2)
def test_a_sampler_alone_and_a_loader_without_one(tmp_path):
    mesh = ash.init()
    sampler, loader = ash.ShardSampler(range(9), mesh), ash.lockstep(range(3 - mesh.get_rank()), mesh)
    assert list(pickle.loads(pickle.dumps(sampler))) == list(sampler)
    seen = [next(iter(sampler))]
    next(iter(loader))
    ash.save_sharded([sampler, loader], tmp_path)
    sampler, loader = ash.load_sharded(tmp_path, [ash.ShardSampler(range(9), mesh, (1, 0)), loader])
    assert ash.all_reduce(torch.tensor(seen + list(sampler)).bincount(minlength=9), mesh).tolist() == [1] * 9
    assert list(loader) == [[1, 2], [1, None]][mesh.get_rank()]
    assert loader.state_dict()["steps"] == 0  # so that the next epoch is whole
    with pytest.raises(ValueError, match="would have another order"):
        ash.lockstep(DataLoader(range(4), shuffle=True), mesh).load_state_dict(loader.state_dict() | {"steps": 1})
    with pytest.raises(ValueError, match="saved with length 9"):
        ash.ShardSampler(range(8), mesh).load_state_dict(sampler.state_dict())
    with pytest.raises(ValueError, match="saved on 3 rank"):
        loader.load_state_dict(loader.state_dict() | {"ranks": 3})


@on(2)
def test_version_1_of_the_state():
    sampler = ash.ShardSampler(range(10), ash.init(), shuffle=False, batch_size=4)
    loader = ash.load(DATA / "loader-state-v1.safetensors", ash.lockstep(sampler, ash.init()))
    assert sampler.epoch == 2 and list(loader) == [[[4, 5], [8]], [[6, 7], [9]]][ash.init().get_rank()]


@pytest.mark.parametrize("is_batch_sampler", [False, True])
@on(1, 2)
def test_samples_that_workers_have_only_fetched_do_not_count_as_used(is_batch_sampler):
    mesh = ash.init()
    sampler = ash.ShardSampler(range(40), mesh, shuffle=False, batch_size=2 * mesh.size() if is_batch_sampler else None)
    options = {"batch_sampler": sampler} if is_batch_sampler else {"sampler": sampler, "batch_size": 2}
    seen = torch.cat(list(itertools.islice(DataLoader(range(40), num_workers=2, **options), 2)))
    pickle.dumps(sampler)
    (resumed := ash.ShardSampler(range(40), mesh, shuffle=False)).load_state_dict(sampler.state_dict())
    counts = torch.tensor([*seen.tolist(), *resumed]).bincount(minlength=40)
    assert ash.all_reduce(counts, mesh).tolist() == [1] * 40
    next(iter(DataLoader(range(40), num_workers=1, in_order=False, **options)))
    with pytest.raises(RuntimeError, match="cannot tell which samples"):
        sampler.state_dict()
