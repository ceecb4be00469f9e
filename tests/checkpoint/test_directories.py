import copy
import multiprocessing
import os
import random
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close

import anyshard as ash
from anyshard import Replicate, Shard
from anyshard.checkpoint.manifest import NAME, ManifestEntry
from anyshard.checkpoint.selections import from_json
from anyshard.distributed.joining import join_locally
from tests.marks import slow_cases
from tests.paths import DATA
from tests.ranks import on
from tests.splits import awkward_placements, awkwardly
from tests.tiny import padded_batch, tiny_model, whole

SHAPES = [(10,), (0,), (0, 4), (3, 0, 2), (), (6,), (7, 5), (4, 6, 5), (3, 300_000), (900, 700)]


def dense_state():
    return {f"t{i}": torch.arange(float(torch.Size(shape).numel())).view(shape) + 1 for i, shape in enumerate(SHAPES)}


def save_awkwardly(directory, shape):
    mesh, rng = ash.init(shape), random.Random(0)
    state = {name: awkwardly(rng, x, mesh) for name, x in dense_state().items()} | {"step": 3}
    ash.save_sharded(state, directory / "sharded")
    ash.save(state, directory / "single")


def load_awkwardly(directory, shape):
    mesh, rng = ash.init(shape), random.Random(1)
    with (directory / "single").open("rb") as stream:
        for load, source in [(ash.load_sharded, directory / "sharded")] * 3 + [
            (ash.load, directory / "single"),
            (ash.load, stream),
        ]:
            into = {
                name: ash.distribute(x * 0, mesh, awkward_placements(rng, x.shape, shape, pending=False), src=None)
                for name, x in dense_state().items()
            }
            assert load(source, into | {"step": 0})["step"] == 3
            assert_close({name: x.full_tensor() for name, x in into.items()}, dense_state(), rtol=0, atol=0)


@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_any_layout_loads_on_any_other(shape, on_ranks, tmp_path):
    on_ranks(4, save_awkwardly, tmp_path, shape)
    for count, other in ((1, (1,)), (3, (3,)), (4, (2, 2))):
        on_ranks(count, load_awkwardly, tmp_path, other)
    assert_close(ash.load_sharded(tmp_path / "sharded"), dense_state() | {"step": 3}, rtol=0, atol=0)
    stored = sum(path.stat().st_size for path in (tmp_path / "sharded").iterdir())
    assert stored < sum(x.nbytes for x in dense_state().values()) + 20_000


def assert_version_1_loads():
    into = {"x": ash.distribute(torch.zeros(6), ash.init(), [Shard(0)]), "step": 0}
    loaded = ash.load_sharded(DATA / "sharded-v1", into)
    assert (loaded["x"].tolist(), into["step"]) == ([0, 1, 2, 3, 4, 5], 7)


@on(1, 3)
def test_a_version_1_directory_loads_on_any_ranks():
    assert_version_1_loads()


@pytest.mark.slow
def test_a_version_1_directory_loads_on_more_ranks_than_rows():
    ash.launch(assert_version_1_loads, ranks=7, timeout=200)  # a pool of 7 would be kept for no other test


@on(1, 3)
def test_a_version_2_directory_loads_on_any_ranks():
    into = {"x": ash.distribute(torch.zeros(23), ash.init(), [Shard(0)]), "step": 0}
    assert ash.load_sharded(DATA / "sharded-v2", into)["x"].tolist() == list(range(1, 24)) and into["step"] == 7


def state_of_rank(rank):
    return {"own": torch.full((2,), rank), "same": torch.arange(3.0), "cursor": 10 * rank}


@on(2, 3)
def test_a_version_3_directory_gives_each_rank_its_own_values_on_as_many_ranks():
    mesh = ash.init()
    with nullcontext() if mesh.size() == 3 else pytest.warns(UserWarning, match="3 ranks saved.*plain values, own"):
        assert_close(ash.load_sharded(DATA / "sharded-v3"), state_of_rank(mesh.get_rank() * (mesh.size() == 3)))


@on(4)
def test_copies_that_differ_are_all_kept(tmp_path):
    mesh = ash.init((2, 2))
    rank, placements = mesh.get_rank(), [Replicate(), Shard(0)]
    x = ash.distribute(torch.zeros(4), mesh, placements)
    x.to_local().fill_(rank)
    ash.save_sharded(state_of_rank(rank) | {"x": x}, tmp_path)
    into = ash.load_sharded(tmp_path, state_of_rank(9) | {"x": x * 0})
    assert into.pop("x").to_local().tolist() == [rank] * 2
    assert_close(into, state_of_rank(rank))


@pytest.mark.parametrize(
    "pieces",
    [
        [[[[[0, 1]], 2, 4]], [[[[1, 2]], 2, 3]]],  # a gap
        [[[[[0, 1]], 2, 4]], [[[[0, 1]], 2, 4]]],  # the right number of elements, but half of them twice
        [[[[[0, 2]], 1, 4]]],  # copies that overlap
        [[[[[0, 4]], 4, 3]]],
        [[[[[0, 4]], 4.0, 2]]],
    ],
)
def test_periodic_pieces_must_cover_their_tensor_once(pieces):
    entry = ManifestEntry(torch.float32, (8,), {str(nth): from_json([piece]) for nth, piece in enumerate(pieces)})
    with pytest.raises(ValueError, match="piece"):
        entry.check()


@on(4)
def test_a_rank_reads_little_more_than_it_needs(tmp_path):
    mesh, dense, counts = ash.init(), torch.ones(4000, 1000), []
    ash.save_sharded([ash.distribute(dense, mesh, [Shard(0, (3000, 0, 1000, 0))], src=None)], tmp_path)
    into, preadv = [ash.distribute(dense * 0, mesh, [Shard(0)], src=None)], os.preadv
    with mock.patch.object(os, "preadv", lambda *args: counts.append(preadv(*args)) or counts[-1]):
        ash.load_sharded(tmp_path, into)
    assert into[0].all() and sum(counts) < 1.15 * dense.nbytes / 4


def train(directory, steps, action, as_dicts=False):
    torch.manual_seed(0)
    mesh = ash.init()
    model = tiny_model() if mesh.size() == 1 else ash.parallelize(tiny_model(), mesh)
    optimizer, ids = torch.optim.AdamW(model.parameters()), padded_batch()["input_ids"]
    if action == "load" and as_dicts:
        loaded = ash.load_sharded(directory, {"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        optimizer.load_state_dict(loaded["optimizer"])
    elif action == "load":
        ash.load_sharded(directory, {"model": model, "optimizer": optimizer})
    for _ in range(steps):
        model(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        model.model.norm.requires_grad_(False)
    if action == "save":
        ash.save_sharded({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, directory)
    for parameter, state in optimizer.state.items():
        assert getattr(state["exp_avg"], "placements", None) == getattr(parameter, "placements", None)
    moments = {i: {key: whole(x) for key, x in state.items()} for i, state in optimizer.state_dict()["state"].items()}
    return copy.deepcopy(([whole(p).detach() for p in model.parameters()], moments))


@pytest.mark.parametrize(("before", "after"), [(2, 3), (3, 1), (1, 2)])
@pytest.mark.parametrize("as_dicts", [False, True])
def test_resuming_into_a_fresh_optimizer_is_exact(before, after, as_dicts, on_ranks, tmp_path):
    saved = on_ranks(before, train, tmp_path, 2, "save")[0]
    assert {int(state["step"]) for state in saved[1].values()} == {1, 2}
    assert_close(on_ranks(after, train, tmp_path, 0, "load", as_dicts)[0], saved, rtol=0, atol=0)
    on_ranks(after, train, tmp_path, 1, "load", as_dicts)


def overwrite(directory, value, victim=None, stage=0):
    """The victim is killed at the given one of its calls that change the directory."""
    mesh, calls = ash.init(), iter(range(1000))

    def fatal(function):
        def call(*args, **kwargs):
            if mesh.get_rank() == victim and next(calls) == stage:
                os.kill(os.getpid(), signal.SIGKILL)
            return function(*args, **kwargs)

        return call

    state = {name: ash.distribute(torch.full((5,), value), mesh, [Shard(0)]) for name in "ab"} | {"value": value}
    with mock.patch.multiple(os, **{name: fatal(getattr(os, name)) for name in ("fsync", "replace", "unlink")}):
        ash.save_sharded(state, directory)


def overwrite_as(store, rank, *arguments):
    join_locally(torch.distributed.FileStore(str(store), 2), rank, 2)
    overwrite(*arguments)


def killed_overwrite(store, *arguments):
    """Whether the victim was killed. The ranks are forks of one server, as there are many stages to start."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["anyshard", "pytest"])
    ranks = [context.Process(target=overwrite_as, args=(store, rank, *arguments)) for rank in (0, 1)]
    for rank in ranks:
        rank.start()
    try:
        for rank in ranks:
            rank.join(60)
        codes = [rank.exitcode for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert codes == [0, 0] or (-signal.SIGKILL in codes and None not in codes)
    return any(codes)


@pytest.mark.parametrize("victim", [*slow_cases(0), 1])
def test_a_kill_at_any_stage_leaves_the_old_checkpoint_or_the_new(victim, on_ranks, tmp_path, tmp_path_factory):
    (tmp_path / "notes.safetensors").write_text("not ours")
    outcomes = []
    for stage in range(100):
        on_ranks(2, overwrite, tmp_path, 1)
        assert len(list(tmp_path.iterdir())) == 4
        if not killed_overwrite(tmp_path_factory.mktemp("store") / "file", tmp_path, 2, victim, stage):
            break
        loaded = ash.load_sharded(tmp_path)
        assert loaded["a"].tolist() == loaded["b"].tolist() == [loaded["value"]] * 5
        outcomes.append(loaded["value"])
    assert outcomes == sorted(outcomes) and set(outcomes) == {1, 2}


@on(3)
def test_a_failure_on_one_rank_raises_on_all(tmp_path):
    mesh = ash.init()
    odd, x = mesh.get_rank() == 2, ash.distribute(torch.ones(6), mesh, [Shard(0)])
    ash.save_sharded({"x": x}, tmp_path)
    for kind, message, attempt in (
        (
            TypeError,
            "cannot save the object",
            lambda: ash.save_sharded({"x": x, "y": object() if odd else 1}, tmp_path),
        ),
        (ValueError, "disagree on y", lambda: ash.save_sharded({"x": x, "y": torch.ones(1 + odd)}, tmp_path)),
        (OSError, "missing", lambda: ash.save_sharded({"x": x}, tmp_path / "missing" if odd else tmp_path)),
        (OSError, "missing", lambda: ash.save({"x": x, "y": -x}, tmp_path / "missing" / "file" if odd else os.devnull)),
        (
            ValueError,
            r"only `into` has \['y'\]",
            lambda: ash.load_sharded(tmp_path, {"x": x} | ({"y": x} if odd else {})),
        ),
        (ValueError, "pending", lambda: ash.load_sharded(tmp_path, {"x": x.redistribute([ash.Partial()])})),
    ):
        with pytest.raises(kind, match=message):
            attempt()
    assert ash.load_sharded(tmp_path, {"x": x.redistribute([Replicate()]) * 0})["x"].sum() == 6
    ash.save_sharded({"x": x, "seed": torch.tensor(mesh.get_rank())}, tmp_path)
    assert ash.load_sharded(tmp_path)["seed"] == mesh.get_rank()
    if odd:
        (shard,) = tmp_path.glob("*-2.safetensors")
        shard.write_bytes(shard.read_bytes()[:-17] + b"!" + shard.read_bytes()[-16:])
    with pytest.raises(ValueError, match="the tensor x does not match"):
        ash.load_sharded(tmp_path, {"x": x, "seed": torch.tensor(0)})


def test_damaged_manifests_and_foreign_shards_are_refused(tmp_path):
    directory = Path(shutil.copytree(DATA / "sharded-v1", tmp_path / "copy"))
    saved = ash.load(directory / NAME)
    text, (first, second, *_) = saved["manifest"].decode(), sorted(directory.glob("*.safetensors"))
    shutil.copy(first, tmp_path)
    for changes, message in (
        ({"manifest": text.replace(first.name, f"../{first.name}").encode()}, "not the name of a shard"),
        ({"version": 4}, "upgrade"),
    ):
        ash.save(saved | changes, directory / NAME)
        with pytest.raises(ash.CheckpointError, match=message):
            ash.load_sharded(directory)
    ash.save(saved, directory / NAME)
    shutil.copy(second, first)
    with pytest.raises(ash.CheckpointError, match="belongs to another"):
        ash.load_sharded(directory)
