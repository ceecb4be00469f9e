"""One rank that fails alone, and threads that share a mesh."""

import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import anyshard as ash
from anyshard.distributed import context_of
from tests.marks import slow_cases
from tests.ranks import on, spare_mesh


def on_two_threads(first, second):
    """The results or errors of two functions that run at once."""
    outcomes = {}

    def run(function):
        try:
            outcomes[function] = function()
        except RuntimeError as error:
            outcomes[function] = error

    threads = [threading.Thread(target=run, args=[each], name=f"job {i}") for i, each in enumerate((first, second))]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(60)
    return [outcomes[first], outcomes[second]]


@pytest.mark.parametrize("delays", [[(0, 0.3), (0.9, 0.6)], [(0, 0.6), (0.6, 0)]], ids=["overlapping", "crossed"])
@on(2, both_transports=True)
def test_threads_that_sum_in_another_order_on_each_rank_are_named(delays):
    mesh = spare_mesh()

    def summing(job):
        def run():
            time.sleep(delays[mesh.get_rank()][job])
            return ash.all_reduce(torch.full((50_000,), job + 1.0), mesh)

        return run

    for outcome in on_two_threads(summing(0), summing(1)):
        assert "Threads must use a mesh one at a time" in str(outcome)


@pytest.mark.parametrize("first", ["a thread", "the main thread"])
@on(2, both_transports=True)
def test_threads_that_never_overlap_are_named_too(first):
    mesh = spare_mesh()

    def total(name):
        if name == "the main thread":
            return ash.all_reduce(torch.ones(()), mesh)
        with ThreadPoolExecutor(1, thread_name_prefix=name) as pool:
            return pool.submit(ash.all_reduce, torch.ones(()), mesh).result()

    with pytest.raises(RuntimeError, match="in the same order on every rank"):
        for name in [first, "another"][:: 1 if mesh.get_rank() else -1]:
            total(name)


def save_while_training(folder):
    mesh = ash.init()
    model, state = ash.DataParallel(torch.nn.Linear(3, 3), mesh), {"x": torch.ones(3)}
    return on_two_threads(
        lambda: [model(torch.ones(2, 3)).sum().backward() for _ in range(2000)],
        lambda: [ash.save_sharded(state, folder) for _ in range(100)],
    )


def test_a_thread_that_saves_while_another_trains_is_named(tmp_path):
    for outcomes in ash.launch(save_while_training, tmp_path, ranks=2, timeout=100):
        assert all("Threads must use a mesh one at a time" in str(outcome) for outcome in outcomes)


@on(2, both_transports=True)
def test_threads_may_take_turns():
    mesh = ash.init()

    def total():
        return ash.all_reduce(torch.ones(()), mesh).item()

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(time.sleep, [0.05, 0.05]))
        for ranks_on_a_thread in ([0], [0], [], [0, 1], [0, 1], [0, 1], [1], []):
            assert (pool.submit(total).result() if mesh.get_rank() in ranks_on_a_thread else total()) == 2


@on(2)
def test_threads_may_have_other_numbers_on_each_rank():
    mesh = spare_mesh()
    numbers = [90 + mesh.get_rank() + offset for offset in range(2)]
    pools = [ThreadPoolExecutor(1, thread_name_prefix=f"ThreadPoolExecutor-{number}") for number in numbers]
    with pools[0], pools[1]:
        for pool in pools * 2:
            assert pool.submit(ash.all_reduce, torch.ones(()), mesh).result() == 2


def fail_after_the_other_rank_has_ended():
    mesh = ash.init()
    ash.all_reduce(torch.ones(()), mesh)
    if mesh.get_rank() == 0:
        context_of(mesh).report_failure(KeyError("late"))
        ash.all_reduce(torch.ones(()), mesh)


def test_a_rank_that_has_failed_does_not_wait_for_one_that_has_ended():
    with pytest.raises(RuntimeError, match="rank 0 failed .*KeyError"):
        ash.launch(fail_after_the_other_rank_has_ended, ranks=2, timeout=100)


@on(3, both_transports=True)
def test_a_failure_on_all_ranks_is_harmless_and_on_one_is_told_to_the_others():
    mesh = spare_mesh()
    for _ in range(2):
        time.sleep(0.3 * mesh.get_rank())
        context_of(mesh).report_failure(KeyError("everywhere"))
        assert ash.all_reduce(torch.ones(()), mesh) == 3
    if mesh.get_rank() == 1:
        context_of(mesh).report_failure(MemoryError("no room"))
    for _ in range(2):
        with pytest.raises(RuntimeError, match="rank 1 failed .*MemoryError: no room"):
            ash.all_reduce(torch.ones(()), mesh)


@on(2)
def test_a_shared_error_names_its_rank(tmp_path):
    rank = ash.init().get_rank()
    with pytest.raises(TypeError, match="^cannot save" if rank else "^rank 1 failed: cannot save"):
        ash.save_sharded([object() if rank else 0], tmp_path)


# Started by hand, so that no launcher ends the survivor.
PROGRAM = """
import sys, torch, anyshard as ash
torch.distributed.init_process_group("gloo", "file://" + sys.argv[2], rank=int(sys.argv[1]), world_size=2)
model = ash.DataParallel(torch.nn.Linear(2, 2), ash.init())
hidden = torch.ones(1, 2, requires_grad=True) * 1
hidden.register_hook(lambda _: {"0": None}[sys.argv[1]])
with model.no_sync():
    model(hidden).sum().backward()
model.backward(None)
"""


@pytest.mark.parametrize("shared_memory", ["1", *slow_cases("0")])
def test_the_error_that_ends_a_rank_reaches_the_others(shared_memory, tmp_path):
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "ANYSHARD_SHARED_MEMORY": shared_memory}
    commands = [["timeout", "60", sys.executable, "-c", PROGRAM, rank, tmp_path / "store"] for rank in "01"]
    ranks = [subprocess.Popen(each, env=environment, stderr=subprocess.PIPE, text=True) for each in commands]
    errors = [rank.communicate()[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == [1, 1], errors
    assert "rank 1 failed while the others went on, so the ranks are out of step: KeyError: '1'" in errors[0]
