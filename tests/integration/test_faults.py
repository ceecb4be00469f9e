"""Jobs that are stopped, killed, short of disk or run twice at once end cleanly, and lose nothing."""

import errno
import os
import resource
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager, suppress
from unittest import mock

import psutil
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import anyshard as ash
from anyshard.checkpoint.manifest import Manifest
from anyshard.checkpoint.staging import locked
from anyshard.cli import main
from anyshard.convert.formats.folder import ModelFolder
from anyshard.distributed.launch import Workers
from anyshard.quality.quantizing import write_quantized
from anyshard.spec.widths import Widths
from tests.ranks import on
from tests.tiny import tiny_model


def test_a_stopped_rank_ends_the_job(monkeypatch):
    monkeypatch.setattr("anyshard.system.process_pool._GRACE_SECONDS", 0.2)
    before = set(psutil.Process().children())
    with pytest.raises(RuntimeError, match="rank 1 was stopped"):
        ash.launch(lambda: ash.init().get_rank() and os.kill(os.getpid(), signal.SIGSTOP), ranks=2, timeout=100)
    assert set(psutil.Process().children()) == before


def test_a_rank_stopped_before_it_reads_a_large_job():
    with Workers(1) as workers, pytest.raises(TimeoutError):
        workers._processes[0].send_signal(signal.SIGSTOP)
        workers.run(len, bytes(10**7), timeout=0.5)


# Gloo's threads get the core only when the main one has nothing to do, and then wait for the GIL as it exits.
EXITS_AT_ONCE = """
import atexit, os, sys
atexit.register(lambda: sum(range(10**7)))
import torch, anyshard as ash
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=int(sys.argv[1]), world_size=2)
mesh = ash.init()
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, [min(os.sched_getaffinity(0))])
    if open(f"/proc/self/task/{thread}/comm").read().startswith("pt_gloo"):
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
sys.setswitchinterval(1)
ash.all_reduce(torch.ones(3), mesh, "max")
"""


def test_exiting_right_after_a_collective_does_not_abort(tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "ANYSHARD_SHARED_MEMORY": "0"}
    commands = [["timeout", "100", sys.executable, "-c", EXITS_AT_ONCE, rank, tmp_path / "store"] for rank in "01"]
    assert [rank.wait() for rank in [subprocess.Popen(each, env=environment) for each in commands]] == [0, 0]


@contextmanager
def files_of_at_most(nbytes):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@on(2)
def test_an_export_replaces_the_old_one_only_when_it_is_complete(tmp_path):
    old, new = (ash.parallelize(tiny_model(seed=seed), ash.init()) for seed in (0, 1))
    old.save_pretrained(tmp_path, max_shard_size="100KB")
    with files_of_at_most(50_000), pytest.raises(Exception, match="too large"):
        new.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), tiny_model(seed=0).state_dict())
    new.save_pretrained(tmp_path)
    assert sorted(os.listdir(tmp_path)) == ["config.json", "generation_config.json", "model.safetensors"]
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), tiny_model(seed=1).state_dict())


@on(1)
def test_an_interrupted_export_of_several_shards_is_never_a_mix(tmp_path):
    old, new = (ash.parallelize(tiny_model(seed=seed), ash.init()) for seed in (0, 1))
    states, replace, seeds = [tiny_model(seed=seed).state_dict() for seed in (0, 1)], os.replace, []
    for stage in range(12):
        old.save_pretrained(tmp_path, max_shard_size="100KB", state_dict=old.state_dict())
        moves = iter([replace] * stage)
        with (
            mock.patch("os.replace", lambda *paths, moves=moves: next(moves)(*paths)),
            suppress(StopIteration, RuntimeError),
        ):
            new.save_pretrained(tmp_path, max_shard_size="100KB")
        found = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
        seeds.append(int(found["model.norm.weight"].equal(states[1]["model.norm.weight"])))
        assert_close(found, states[seeds[-1]], rtol=0, atol=0)
    assert seeds == sorted(seeds) and set(seeds) == {0, 1}


def test_without_locks_two_saves_at_once_leave_a_whole_checkpoint(tmp_path):
    write = Manifest.write

    def write_after_another_job(manifest, directory):
        with mock.patch.object(Manifest, "write", write):
            ash.save_sharded({"x": torch.ones(3)}, directory)
        write(manifest, directory)

    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOLCK, "no locks")):
        ash.save_sharded({"x": torch.zeros(3)}, tmp_path)
        with mock.patch.object(Manifest, "write", write_after_another_job):
            ash.save_sharded({"x": torch.full((3,), 2)}, tmp_path)
    assert ash.load_sharded(tmp_path)["x"].tolist() == [2, 2, 2]


def test_a_directory_that_another_job_keeps_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYSHARD_TIMEOUT", "0.2")
    with locked(tmp_path, shared=True), pytest.raises(TimeoutError, match=f"another job .* {tmp_path}"):
        ash.save_sharded({}, tmp_path)


@on(2)
def test_a_full_disk_is_the_same_error_on_all_ranks(tmp_path):
    state = {"x": ash.distribute(torch.ones(10**5), ash.init(), [ash.Shard(0, (1, 10**5 - 1))])}
    with files_of_at_most(50_000), pytest.raises(OSError) as caught:
        ash.save_sharded(state, tmp_path)
    assert caught.value.errno == errno.EFBIG


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    tiny_model().save_pretrained(path := tmp_path_factory.mktemp("float"))
    return str(path)


@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_quantize_says_so_and_leaves_nothing(sent, source, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr(sys, "argv", ["anyshard", "quantize", source, "-o", str(tmp_path / "small")])
    interrupting = mock.patch("anyshard.quality.quantizing.publish", lambda *_: signal.raise_signal(sent))
    with interrupting, pytest.raises(SystemExit, match="130"):
        main()
    assert capfd.readouterr().err.endswith("interrupted\n") and not os.listdir(tmp_path)


def test_quantize_clears_what_a_kill_left_and_lets_one_of_two_jobs_win(source, tmp_path):
    def fail_while_writing(stage, done, whole):
        return 1 / (stage != "converting" or done < whole / 2)

    with mock.patch("shutil.rmtree"), pytest.raises(ZeroDivisionError):
        write_quantized(ModelFolder(source), Widths(2, 32), tmp_path / "small", fail_while_writing)
    assert list(tmp_path.rglob("*.safetensors"))
    is_writing, errors = threading.Event(), []

    def second_job():
        is_writing.wait(60)
        with pytest.raises(FileExistsError) as caught:
            write_quantized(ModelFolder(source), Widths(8, 32), tmp_path / "small")
        errors.append(caught.value)

    (thread := threading.Thread(target=second_job)).start()
    write_quantized(
        ModelFolder(source),
        Widths(4, 32),
        tmp_path / "small",
        lambda *_: (is_writing.set(), thread.join(0.1)),
    )
    thread.join(60)
    assert errors and not list(tmp_path.rglob(".*"))
    assert ash.from_pretrained(tmp_path / "small").model.layers[0].mlp.up_proj.bits == 4
