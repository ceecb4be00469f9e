"""Pythons, containers and devices that are unlike the usual ones."""

import os
from unittest import mock

import pytest
import torch

import anyshard as ash
from anyshard.comm import context_of, cores, worker
from tests.ranks import on, spare_mesh


@on(2)
def test_shared_memory_in_a_python_without_memfd_create():
    with mock.patch.dict(vars(os)):
        vars(os).pop("memfd_create", None)
        (group,) = context_of(spare_mesh()).groups
        assert group.shared_memory is not None


def in_cgroup(folder, membership, files):
    for name, text in (files | {"self": membership}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")
    return mock.patch.multiple(cores, _MEMBERSHIPS=folder / "self", _CGROUPS=folder)


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "max 100000"}, 64),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "800000 100000"}, 4),
        ("3:cpu,cpuacct:/hidden", {"cpu,cpuacct/cpu.cfs_quota_us": "5", "cpu,cpuacct/cpu.cfs_period_us": "10"}, 1),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
        ("0::/", {}, 64),
    ],
)
def test_cpu_quotas(membership, files, expected, tmp_path):
    with in_cgroup(tmp_path, membership, files):
        assert cores.within_quota(64) == expected


def test_launch_divides_the_quota_and_not_the_host(tmp_path, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    with in_cgroup(tmp_path, "0::/", {"cpu.max": "3 1"}), mock.patch("torch.get_num_threads", lambda: 64):
        assert ash.launch(lambda: os.environ["OMP_NUM_THREADS"], ranks=2, timeout=100) == ["2", "1"]


@on(2)
def test_ranks_that_exceed_the_quota_do_not_spin(tmp_path):
    folder = tmp_path / str(ash.init().get_rank())
    with in_cgroup(folder, "0::/", {"cpu.max": "1 1"}), mock.patch("os.sched_getaffinity", lambda _: range(64)):
        assert context_of(spare_mesh()).groups[0].shared_memory._cores_per_rank == 0


@on(2)
def test_a_device_may_be_a_torch_device():
    assert ash.init(device=torch.device("cpu")) is ash.init()


def test_too_many_ranks_are_refused_before_any_starts():
    with mock.patch("subprocess.Popen", side_effect=AssertionError), pytest.raises(ValueError, match="limit is 256"):
        ash.launch(print, ranks=10_000)


def test_a_gpu_tensor_in_a_job_goes_to_the_ranks_own_gpu(monkeypatch):
    """With no GPU, a CPU tensor is saved as if it were on the first one."""
    with mock.patch("torch.serialization.location_tag", lambda _: "cuda:0"):
        job = worker.dumps(torch.ones(2))
    monkeypatch.setenv("LOCAL_RANK", "3")
    with (
        mock.patch.multiple(torch.cuda, device_count=lambda: 4, set_device=(set_device := mock.Mock())),
        mock.patch.object(torch.UntypedStorage, "cuda", autospec=True, side_effect=lambda self, _: self) as move,
    ):
        assert worker._load_job(job).tolist() == [1, 1]
    assert set_device.call_args.args == move.call_args.args[1:] == (3,)
