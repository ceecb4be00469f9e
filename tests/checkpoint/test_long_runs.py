"""Saves in the background, series of checkpoints, URLs, and DCP's directories."""

import itertools
import os
import pickle
import threading
from contextlib import suppress
from pathlib import Path
from unittest import mock

import fsspec
import pytest
import torch
import torch.distributed.checkpoint as dcp
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from torch import nn
from torch.distributed import tensor as dtensor
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.testing import assert_close

import anyshard as ash
from anyshard.checkpoint.manifest import Manifest
from tests.ranks import on


class Upload(AbstractBufferedFile):
    def _initiate_upload(self):
        self.parts = []

    def _upload_chunk(self, final=False):
        self.parts.append(self.buffer.getvalue())
        if final:
            Bucket.file_of(self.path).write_bytes(b"".join(self.parts))

    def _fetch_range(self, start, end):
        return Bucket.file_of(self.path).read_bytes()[start:end]


class Bucket(AbstractFileSystem):
    """An object store, with no rename and no directories. Its objects are files, so that all ranks see them."""

    protocol = "bucket"

    @classmethod
    def at(cls, folder):
        fsspec.register_implementation("bucket", cls, clobber=True)
        cls.folder = folder
        return "bucket://b"

    @classmethod
    def file_of(cls, path):
        return cls.folder / path.replace("/", "%")

    def ls(self, path, detail=True, **_):
        prefix, found = f"{path}/".lstrip("/"), {}
        for file in self.folder.iterdir():
            if (key := file.name.replace("%", "/")).startswith(prefix):
                name, slash, _ = key.removeprefix(prefix).partition("/")
                size = file.stat().st_size if file.exists() else 0
                found[name] = {"name": prefix + name, "size": size, "type": "directory" if slash else "file"}
        return list(found.values()) if detail else [each["name"] for each in found.values()]

    def _open(self, path, mode="rb", **options):
        return Upload(self, path, mode, **options | {"block_size": 1 << 10})

    def _rm(self, path):
        self.file_of(path).unlink()


def state_of(value, dim=0):
    whole = torch.arange(35.0).view(5, 7) + value
    return {"x": ash.distribute(whole, ash.init(), [ash.Shard(dim)]), "flag": torch.tensor([True]), "step": value}


@on(2, both_transports=True)
def test_a_background_save_has_the_values_of_its_call_while_training_goes_on(tmp_path):
    state, may_publish, write = state_of(1), threading.Event(), Manifest.write
    ash.save_sharded(state_of(0), tmp_path)
    with mock.patch.object(Manifest, "write", lambda *args: may_publish.wait(60) and write(*args)):
        saving = ash.save_sharded(state, tmp_path, background=True)
        for _ in range(20):
            state["x"].add_(state["x"].mean())
        assert not saving.done()
        ash.all_reduce(torch.zeros(()), ash.init())
        may_publish.set()
        loaded = ash.load_sharded(tmp_path)  # which waits for it
    assert saving.done() and saving.result() is None
    assert loaded["step"] == 1 and loaded["x"].equal(state_of(1)["x"].full_tensor())


@on(2)
def test_a_failure_in_the_background_is_raised_once_on_all_ranks(tmp_path):
    ash.save_sharded(state_of(0), tmp_path)
    for notice in (lambda saving: saving.result(), lambda _: ash.save_sharded(state_of(2), tmp_path)):
        with (
            mock.patch.object(Manifest, "write", side_effect=OSError(28, "full")),
            pytest.raises(OSError, match="full"),
        ):
            notice(ash.save_sharded(state_of(1), tmp_path, background=True))
        assert ash.load_sharded(tmp_path)["step"] == 0


@pytest.mark.parametrize("is_remote", [False, True])
@on(2)
def test_a_series_keeps_the_last_few_and_finds_the_newest_that_verifies(is_remote, tmp_path):
    mesh = ash.init()
    series = ash.Checkpoints(Bucket.at(tmp_path) + "/run" if is_remote else tmp_path / "run", keep=2)
    assert series.latest() is None and series.load(state_of(0)) is None
    for step in (8, 9, 10):
        series.save(state_of(step), step, background=step > 8)
    assert series.latest().endswith("run/checkpoint-10")

    def files_of(step):
        return sorted(path for path in tmp_path.rglob("*") if f"checkpoint-{step}" in str(path) and path.is_file())

    def damage(step):
        ash.all_reduce(torch.zeros(()), mesh)
        if mesh.get_rank() == 0:
            data = bytearray((file := files_of(step)[1]).read_bytes())
            data[-30] ^= 1
            file.write_bytes(data)

    assert (len(files_of(8)), len(files_of(9)), len(files_of(10))) == (0, 3, 3)
    damage(10)
    with pytest.warns(UserWarning, match="skipping .*checkpoint-10"):
        loaded = series.load(state_of(0, dim=1))
    assert loaded["step"] == 9 and loaded["x"].full_tensor().equal(state_of(9)["x"].full_tensor())
    series.save(state_of(11), 11)
    assert files_of(9) and not files_of(10)
    damage(9), damage(11)
    with pytest.warns(UserWarning), pytest.raises(ash.CheckpointError, match="no checkpoint in .* verifies"):
        series.load(loaded)


@pytest.mark.parametrize("store", ["bucket", "memory", "file"])
def test_a_save_to_a_url_that_fails_leaves_the_old_one(store, tmp_path):
    root = Bucket.at(tmp_path) if store == "bucket" else f"{store}://{tmp_path}"
    old, new = ({"x": torch.randn(3 << 20), "y": torch.randn(99)} for _ in range(2))
    for save, load, url in ((ash.save, ash.load, f"{root}/f"), (ash.save_sharded, ash.load_sharded, f"{root}/d")):
        with pytest.raises(FileNotFoundError):
            load(url)
        save(old, url)
        with mock.patch("anyshard.checkpoint.writer.Sink.flush", side_effect=OSError("cut")), pytest.raises(OSError):
            save(new, url)
        assert_close(load(url), old)
        save(new, url)
        assert_close(load(url), new)
    files, path = fsspec.url_to_fs(f"{root}/d")
    assert len(files.ls(path)) == 2


def test_a_request_that_fails_is_not_taken_for_a_missing_checkpoint(tmp_path):
    series, ls = ash.Checkpoints(Bucket.at(tmp_path), keep=1), Bucket.ls
    for step in itertools.count():
        series.save({"x": torch.ones(2)}, step)
        requests = itertools.count()

        def flaky(*args, requests=requests, step=step, **kwargs):
            if next(requests) == step:
                raise ConnectionError
            return ls(*args, **kwargs)

        with mock.patch.object(Bucket, "ls", flaky), suppress(ConnectionError):
            assert series.latest()
            series.save({"x": torch.ones(2)}, step)
        assert series.load()["x"].tolist() == [1, 1]
        if next(requests) <= step:
            break


def test_a_chained_url_is_kept_and_its_cache_hides_no_new_manifest(tmp_path):
    url = Bucket.at(tmp_path)
    cached = ash.Checkpoints(f"simplecache::{url}")
    for value in (1, 2):
        ash.Checkpoints(url).save({"x": torch.tensor(value)}, 5)
        assert cached.load()["x"] == value
    assert cached.latest() == f"simplecache::{url}/checkpoint-5"


def test_some_entries_of_a_directory(tmp_path):
    ash.save_sharded({"model": nn.Linear(2, 2), "big": torch.ones(9), 3: "three"}, tmp_path)
    assert (
        list(ash.load_sharded(tmp_path, {"model": nn.Linear(2, 2), 3: None}, keys=["model", 3]).values())[1] == "three"
    )
    with pytest.raises(ValueError, match=r"has no 'models', but only \['model', 'big', 3\]"):
        ash.load_sharded(tmp_path, keys=["models"])


def tied():
    model = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5)).bfloat16()
    model[1].weight = model[0].weight
    return model


@on(3)
def test_a_dcp_directory_is_read_into_any_layout(tmp_path):
    mesh, whole = ash.init(), torch.arange(20.0).view(4, 5)
    torch.manual_seed(0)
    plain = {"model": tied().state_dict(), "more": {"lr": 0.1, "list": [torch.tensor(3), torch.empty(0, 2)]}}
    dcp.save(plain | {"x": dtensor.distribute_tensor(whole, mesh, [dtensor.Shard(0)])}, checkpoint_id=tmp_path)
    assert_close(ash.load_sharded(tmp_path), plain | {"x": whole})
    into = {"model": tied(), "x": ash.distribute(whole * 0, mesh, [ash.Shard(1, (1, 0, 4))])}
    ash.load_sharded(tmp_path, into, keys=into)
    assert_close([into["model"].state_dict(), into["x"].full_tensor()], [plain["model"], whole])


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("by_name", [False, True])
def test_an_optimizer_from_dcp_gets_each_parameters_own_state(by_name, tmp_path):
    old, new = (nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)) for _ in range(2))
    old(torch.randn(3, 2)).square().sum().backward()
    (optimizer := torch.optim.AdamW(old.parameters())).step()
    state = get_optimizer_state_dict(old, optimizer) if by_name else optimizer.state_dict()
    dcp.save({"model": old.state_dict(), "optimizer": state}, checkpoint_id=tmp_path, no_dist=True)
    resumed = torch.optim.AdamW(list(new.parameters())[:: -1 if by_name else 1])
    ash.load_sharded(tmp_path, {"model": new, "optimizer": resumed})
    assert_close(
        [resumed.state[each] for each in new.parameters()], [optimizer.state[each] for each in old.parameters()]
    )


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_series_goes_on_from_the_newest_whole_dcp_directory_and_keeps_it(tmp_path):
    for step in (1, 2):
        dcp.save({"x": torch.full((9,), step)}, checkpoint_id=tmp_path / f"checkpoint-{step}", no_dist=True)
    series, file = ash.Checkpoints(tmp_path, keep=1), tmp_path / "checkpoint-2" / "__0_0.distcp"
    assert series.load()["x"][0] == 2
    file.write_bytes(file.read_bytes().replace(torch.full((9,), 2).numpy().tobytes(), bytes(72)))
    with pytest.warns(UserWarning, match="skipping .*checkpoint-2"):
        assert series.load()["x"][0] == 1
    series.save({"x": torch.ones(1)}, 3)
    assert sorted(os.listdir(tmp_path)) == ["checkpoint-1", "checkpoint-2", "checkpoint-3"]


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_no_code_of_a_dcp_directory_is_run(tmp_path):
    folder, sign = tmp_path / "dcp", tmp_path / "sign"
    dcp.save({"x": torch.ones(2), "object": Touching(sign)}, checkpoint_id=folder, no_dist=True)
    with pytest.raises(ash.CheckpointError, match="cannot read object"):
        ash.load_sharded(folder)
    assert ash.load_sharded(folder, keys=["x"])["x"].tolist() == [1, 1]
    (folder / ".metadata").write_bytes(pickle.dumps(Touching(sign)))
    with pytest.raises(ash.CheckpointError, match=r"cannot read \.metadata"):
        ash.load_sharded(folder)
    assert not sign.exists()
