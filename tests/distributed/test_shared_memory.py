import os
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch

import anyshard as ash
from anyshard.distributed import context_of
from tests.marks import slow_cases
from tests.ranks import on


@on(2, both_transports=True)
def test_one_setting_turns_it_off():
    (group,) = context_of(ash.init()).groups
    assert (group.shared_memory is not None) == (os.environ["ANYSHARD_SHARED_MEMORY"] == "1")


@on(3)
def test_mismatched_collectives_raise_on_all_ranks_and_the_next_one_works():
    mesh = ash.init()
    (group,), odd = context_of(mesh).groups, mesh.get_rank() == 1
    for attempt in (
        lambda: ash.all_reduce(torch.ones(4 + odd), mesh),
        lambda: ash.all_reduce(torch.ones(10**6 * odd), mesh),
        lambda: ash.all_reduce(torch.ones(4, dtype=torch.int32 if odd else None), mesh),
        lambda: ash.all_reduce(torch.ones(4), mesh, "max" if odd else "min"),
        lambda: group.broadcast(torch.ones(4), int(odd)),
        lambda: group.broadcast(torch.ones(4), 0) if odd else group.all_reduce(torch.ones(4)),
        lambda: group.all_gather(torch.ones(2), [2, 2, 2 + odd]),
    ):
        with pytest.raises(RuntimeError, match="collectives do not match: rank . calls"):
            attempt()
        assert ash.all_reduce(torch.ones(1), mesh) == 3


def many_sums():
    mesh, generator = ash.init(), torch.Generator().manual_seed(0)
    for size in [1, 1000, 4097, 65_536, 65_537, 300_001] * 5:
        addends = torch.randn(mesh.size(), size, generator=generator)
        assert ash.all_reduce(addends[mesh.get_rank()].clone(), mesh).equal(sum(addends))
    return context_of(mesh).groups[0].shared_memory is not None


@pytest.mark.slow
def test_eight_ranks_sum_in_rank_order():
    assert ash.launch(many_sums, ranks=8, timeout=200) == [True] * 8


def interrupted_wait():
    mesh = ash.init()
    if mesh.get_rank() == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            ash.all_reduce(torch.ones(10**6), mesh)
    else:
        time.sleep(2)
    with pytest.raises(RuntimeError, match="rank 0 gave up" if mesh.get_rank() else "out of step"):
        ash.all_reduce(torch.ones(10**6), mesh)


def test_ctrl_c_interrupts_a_wait():
    ash.launch(interrupted_wait, ranks=2, timeout=100)


def test_a_stalled_rank_is_named_after_the_timeout(monkeypatch):
    monkeypatch.setenv("ANYSHARD_TIMEOUT", "5")
    with pytest.raises(RuntimeError, match="rank 1 did not join a collective within 5 seconds"):
        ash.launch(
            lambda: time.sleep(100) if ash.init().get_rank() else ash.all_reduce(torch.ones(1), ash.init()),
            ranks=2,
            timeout=90,
        )


# Started by hand, so that no launcher ends the survivors.
PROGRAM = """
import os, sys, time, torch, torch.distributed as dist, anyshard as ash
rank = int(sys.argv[1])
dist.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=3)
mesh = ash.init()
ash.all_reduce(torch.ones(20_000_000), mesh)
if rank == 2:
    if os.fork() == 0:  # a data loader's worker, which outlives its rank
        time.sleep(8)
        os._exit(0)
    os.kill(os.getpid(), 9)
start = time.monotonic()
try:
    ash.all_reduce(torch.ones(1), mesh)
except RuntimeError as error:
    print(time.monotonic() - start < 5, error, os.listdir("/dev/shm"), flush=True)
os._exit(0)
"""


@pytest.mark.parametrize("small_shm", [False, *slow_cases(True)])
def test_a_killed_rank_is_named_and_leaves_nothing(small_shm, tmp_path):
    ranks = 'for rank in 0 1 2; do "$0" -c "$1" $rank "$2" & done; wait'
    command, before = ["sh", "-c", ranks, sys.executable, PROGRAM, tmp_path / "store"], os.listdir("/dev/shm")
    if small_shm:
        if not shutil.which("unshare") or subprocess.run(["unshare", "-rm", "true"]).returncode:
            pytest.skip("needs mount namespaces")
        command[2], before = f"mount -t tmpfs -o size=64m none /dev/shm || exit; {ranks}", []
        command[:0] = ["unshare", "-rm"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONUNBUFFERED": ""}
    done = subprocess.run(command, capture_output=True, text=True, timeout=100, env=environment)
    assert done.stdout == f"True rank 2 ended while this rank waited for it {before}\n" * 2, done.stderr
