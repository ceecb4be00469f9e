"""Pythons, containers and devices that are unlike the usual ones."""

import os
import tempfile
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import anyshard as ash
from anyshard.distributed import context_of
from anyshard.distributed.launch import _load_job, dumps
from anyshard.system import environment, resources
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
        (folder / name).write_bytes(os.fsencode(text + "\n"))
    return mock.patch.multiple(resources, _MEMBERSHIPS=folder / "self", _CGROUPS=folder)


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
        assert resources.within_quota(64) == expected


CGROUP_NAMES = st.binary(min_size=1, max_size=4).map(lambda name: os.fsdecode(b"g" + name.translate(None, b"/\n\0")))
LIMITS = st.none() | st.integers(0, 10**7)


@given(st.lists(st.tuples(CGROUP_NAMES, LIMITS, LIMITS), max_size=3), st.booleans())
@example([("a:b\rc\udcff", 200_000, 5000)], True)
def test_the_tightest_limit_of_any_nested_cgroups_counts(groups, is_version_2):
    path, files, used = "", {}, 1000
    for name, quota, memory in groups:
        path += f"{name}/"
        if is_version_2:
            files[f"{path}cpu.max"] = f"{'max' if quota is None else quota} 100000"
            files[f"{path}memory.max"] = "max" if memory is None else str(memory)
            files[f"{path}memory.stat"] = f"anon {used}\nfile 77"
        else:
            files[f"cpu/{path}cpu.cfs_quota_us"] = "-1" if quota is None else str(quota)
            files[f"cpu/{path}cpu.cfs_period_us"] = "100000"
            files[f"memory/{path}memory.limit_in_bytes"] = str(2**63 - 4096 if memory is None else memory)
            files[f"memory/{path}memory.stat"] = f"cache 77\ntotal_rss {used}"
    membership = f"0::/{path}" if is_version_2 else f"3:memory:/{path}\n2:cpu:/{path}\n1:name=systemd:/\n0::/"
    quotas = [quota // 100_000 for _, quota, _ in groups if quota is not None]
    rooms = [memory - used for _, _, memory in groups if memory is not None]
    with (
        tempfile.TemporaryDirectory() as folder,
        in_cgroup(Path(folder), membership, files),
        mock.patch("psutil.virtual_memory", return_value=mock.Mock(available=10**9)),
    ):
        assert resources.within_quota(64) == max(1, min([64, *quotas]))
        assert resources.free_memory() == max(0, min([10**9, *rooms]))


@given(st.text("0123456789.") | st.text(st.characters(codec="utf-8", exclude_characters="\0")))
@example("9" * 400)
@example("0.0001")
def test_any_setting_is_usable_or_named_in_an_error(text):
    with mock.patch.dict(os.environ, ANYSHARD_TIMEOUT=text, ANYSHARD_SOCKETS=text):
        try:
            timeout = timedelta(seconds=environment.timeout_seconds())
        except ValueError as error:
            assert "ANYSHARD_TIMEOUT" in str(error)
        else:
            assert timedelta(milliseconds=1) <= timeout < timedelta(microseconds=2**63 / 1000)
        if text not in ("", "0", "1"):
            with pytest.raises(ValueError, match="ANYSHARD_SOCKETS must be 0 or 1"):
                environment.allows_sockets()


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
        job = dumps(torch.ones(2))
    monkeypatch.setenv("LOCAL_RANK", "3")
    with (
        mock.patch.object(torch.cuda, "device_count", lambda: 4),
        mock.patch.object(torch.UntypedStorage, "cuda", autospec=True, side_effect=lambda self, _: self) as move,
    ):
        assert _load_job(job).tolist() == [1, 1]
    assert move.call_args.args[1:] == (3,)
