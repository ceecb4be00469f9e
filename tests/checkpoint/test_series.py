"""`Checkpoints` deletes only what it knows to be its own, and starts afresh only where nothing was saved."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

import anyshard as ash
from anyshard.checkpoint.manifest import NAME, Manifest
from tests.checkpoint.test_long_runs import Bucket


def save(series, *steps):
    for step in steps:
        series.save({"x": torch.tensor(step)}, step)
    return series


def resumed(folder):
    return int(ash.Checkpoints(folder).load()["x"])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("steps", [(1100, 1200), (1000,)])
@pytest.mark.parametrize("links_files", [False, True])
def test_the_target_of_a_link_is_never_touched(tmp_path, steps, links_files):
    save(ash.Checkpoints(tmp_path / "base"), 1000)
    before, link = contents(tmp_path / "base"), tmp_path / "finetune" / "checkpoint-1000"
    link.parent.mkdir()
    if links_files:
        shutil.copytree(tmp_path / "base" / link.name, link, copy_function=os.symlink)
    else:
        link.symlink_to(tmp_path / "base" / link.name)
    with pytest.raises(TypeError):
        ash.Checkpoints(link.parent).save({"x": object()}, steps[0])
    assert resumed(link.parent) == 1000
    save(ash.Checkpoints(link.parent, keep=2), *steps)
    assert contents(tmp_path / "base") == before
    assert sorted(os.listdir(link.parent)) == [f"checkpoint-{step}" for step in steps]


def test_a_folder_that_is_itself_a_checkpoint_is_refused(tmp_path):
    ash.save_sharded({"x": torch.ones(1)}, tmp_path)
    for attempt in (ash.Checkpoints.load, lambda series: save(series, 1)):
        with pytest.raises(ValueError, match="is itself a checkpoint"):
            attempt(ash.Checkpoints(tmp_path))


def test_a_step_may_have_leading_zeros(tmp_path):
    ash.save_sharded({"x": torch.tensor(500)}, tmp_path / "checkpoint-000500")
    assert resumed(tmp_path) == 500
    save(ash.Checkpoints(tmp_path, keep=1), 600)
    assert os.listdir(tmp_path) == ["checkpoint-600"]


@pytest.mark.filterwarnings("ignore:skipping")
@pytest.mark.parametrize("fault", ["no manifest", "another program's", "a dead link"])
def test_what_is_not_recognized_is_not_taken_for_nothing(tmp_path, fault):
    place = tmp_path / "checkpoint-5"
    if fault == "a dead link":
        place.symlink_to(tmp_path / "unmounted")
    elif fault == "no manifest":
        save(ash.Checkpoints(tmp_path), 5)
        (place / NAME).unlink()
        with pytest.raises(TypeError):
            ash.Checkpoints(tmp_path).save({"x": object()}, 5)
    else:
        place.mkdir()
        torch.save({}, place / "model.pt")
    before = contents(place)
    with pytest.raises(ash.CheckpointError, match=f"checkpoint-5 has no {NAME}"):
        ash.Checkpoints(tmp_path).load()
    save(ash.Checkpoints(tmp_path, keep=1), 6, 7)
    assert contents(place) == before and os.path.lexists(place)


def test_what_a_kill_left_is_cleared_and_other_files_are_kept(tmp_path):
    series, run = save(ash.Checkpoints(tmp_path / "run", keep=1), 1), tmp_path / "run"

    def copy_as_it_is(_, folder):
        shutil.copytree(folder, tmp_path / "killed")
        raise OSError

    with mock.patch.object(Manifest, "write", copy_as_it_is), pytest.raises(OSError):
        save(series, 2)
    shutil.copytree(tmp_path / "killed", run / "checkpoint-2", dirs_exist_ok=True)
    shutil.copytree(tmp_path / "killed", tmp_path / "first" / "checkpoint-2")
    assert resumed(run) == 1 and ash.Checkpoints(tmp_path / "first").load() is None
    (run / "checkpoint-1" / "notes").touch()
    save(series, 3)
    assert sorted(os.listdir(run)) == ["checkpoint-1", "checkpoint-3"]
    assert sorted(os.listdir(run / "checkpoint-1")) == ["anyshard.unfinished", "notes"]
    shutil.rmtree(run / "checkpoint-3")
    assert ash.Checkpoints(run).load() is None


@pytest.mark.parametrize("keep", [3, None])
@pytest.mark.parametrize("is_remote", [False, True])
def test_a_run_that_has_gone_back_resumes_where_it_last_saved(tmp_path, keep, is_remote):
    folder = Bucket.at(tmp_path) + "/run" if is_remote else str(tmp_path)
    series = save(ash.Checkpoints(folder, keep), 100, 200, 300)
    for step in (110, 120, 130, 140, 250):
        save(series, step)
        assert resumed(folder) == step
    assert ash.load_sharded(f"{folder}/checkpoint-300")["x"] == 300
    save(series, 300)
    assert resumed(folder) == 300
    save(series, 310, 320)
    assert is_remote or not keep or sorted(os.listdir(folder)) == [f"checkpoint-{step}" for step in (300, 310, 320)]


def test_a_path_is_fixed_when_it_is_given(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    in_home, relative = ash.Checkpoints("~/runs"), ash.Checkpoints("runs")
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    save(in_home, 1), save(relative, 2)
    assert (resumed(tmp_path / "home" / "runs"), resumed(tmp_path / "runs"), os.listdir()) == (1, 2, [])


def test_a_bucket_that_does_not_exist_is_an_error(tmp_path):
    save(ash.Checkpoints(Bucket.at(tmp_path) + "/run"), 1)
    ls = Bucket.ls

    def ls_as_on_s3(store, path, **options):
        if not (found := ls(store, path, **options)):
            raise FileNotFoundError(path)
        return found

    with mock.patch.multiple(Bucket, create=True, ls=ls_as_on_s3, split_path=lambda _, path: path.split("/", 1)):
        assert ash.Checkpoints("bucket://b/new").load() is None
        for attempt in (ash.Checkpoints.load, lambda series: save(series, 1)):
            with pytest.raises(ValueError, match="bucket 'typo', which does not exist"):
                attempt(ash.Checkpoints("bucket://typo/run"))


def test_keeping_all_costs_the_same_at_every_save(tmp_path):
    series = save(ash.Checkpoints(tmp_path, keep=None), 0)
    with mock.patch.object(Path, "iterdir", autospec=True, side_effect=Path.iterdir) as iterdir:
        save(series, 1, 2)
    assert mock.call(tmp_path) not in iterdir.call_args_list


FULL_DISK = """
import sys, torch, anyshard as ash
from unittest import mock

def main(folder):
    mock.patch("anyshard.checkpoint.manifest.Manifest.write", side_effect=OSError(28, "No space left")).start()
    ash.save_sharded({"x": torch.ones(1)}, folder, background=True)
"""


def test_a_last_save_that_fails_in_the_background_fails_the_job(tmp_path):
    program = FULL_DISK + "log = open(sys.argv[1] + '/log', 'w'); log.write('kept'); main(sys.argv[1])"
    done = subprocess.run([sys.executable, "-c", program, tmp_path], capture_output=True, text=True, timeout=100)
    assert done.returncode == 1 and "No space left" in done.stderr and (tmp_path / "log").read_text() == "kept"
    with pytest.raises(OSError, match="No space left"):
        ash.launch(exec, FULL_DISK + f"main({str(tmp_path)!r})", {}, ranks=2, timeout=100)
