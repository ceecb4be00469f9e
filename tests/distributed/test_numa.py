"""`ranks="auto"`, on described topologies."""

import os
import threading
from functools import partial
from itertools import groupby
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import anyshard as ash
from anyshard.system import numa
from anyshard.system.resources import divide_threads
from tests.ranks import started_ranks


@pytest.fixture
def nodes(tmp_path, monkeypatch):
    def describe(*lists):
        for number, cores in enumerate(lists):
            (folder := tmp_path / "nodes" / f"node{number}").mkdir(parents=True)
            (folder / "cpulist").write_text(f"{cores}\n")

    monkeypatch.setattr(numa, "_NODES", tmp_path / "nodes")
    return describe


@pytest.mark.parametrize(
    ("lists", "allowed", "expected"),
    [
        (["0-1,4-5", "2-3,6,7"], range(8), (2, [[0, 1, 4, 5], [2, 3, 6, 7]])),
        (["0-1", "", "2-3"], range(3), (2, [[0, 1], [2]])),  # a node of memory alone, and a core that is not ours
        (["0-3", "4-7"], range(4), (1, None)),
        ([], range(4), (1, None)),
        (range(11), range(11), (11, [[core] for core in range(11)])),
    ],
)
def test_each_node_with_cores_gets_a_rank(lists, allowed, expected, nodes):
    nodes(*lists)
    with mock.patch("os.sched_getaffinity", return_value=set(allowed)):
        assert numa.one_for_each_node() == expected


@given(st.sets(st.integers(0, 70)))
def test_any_list_of_cores_is_read_back(cores):
    runs = [[core for _, core in run] for _, run in groupby(enumerate(sorted(cores)), lambda pair: pair[1] - pair[0])]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    assert numa._cores_in(text + "\n") == cores


def test_threads_follow_the_cores():
    assert divide_threads(12, [16, 8]) == [8, 4] and divide_threads(3, [1] * 2) == [2, 1]
    assert divide_threads(1, [4, 4]) == [1, 1]


@pytest.mark.parametrize(("quota", "threads"), [(99, 2), (2, 1)])
def test_under_torchrun_a_rank_pins_itself(quota, threads, nodes):
    nodes("0-3", "4-7")
    with (
        mock.patch("os.sched_getaffinity", return_value=set(range(8))),
        mock.patch("psutil.cpu_count", lambda logical=True: 8 if logical else 4),
        mock.patch.object(numa, "within_quota", lambda cores: min(cores, quota)),
        mock.patch("os.sched_setaffinity") as pin,
    ):
        with pytest.raises(ValueError, match="needs --nproc-per-node 2"):
            numa.pin_to_node(0, 3)
        assert numa.pin_to_node(1, 2) == threads
    assert pin.call_args.args == (0, [4, 5, 6, 7])


@pytest.mark.slow
@pytest.mark.skipif(len(os.sched_getaffinity(0)) < 2, reason="needs two cores")
def test_pinned_ranks_find_their_shares_and_answer(nodes, variant):
    before = os.sched_getaffinity(0)
    nodes(*(cores := sorted(before)[:2]))
    load = partial(ash.LLM, variant("llama"), "auto", "auto", 8, "layers")
    with started_ranks(load) as (llm, processes), ash.LLM(variant("llama"), bits=8) as one:
        assert llm.generate([[5, 6]], 9, logprobs=True) == one.generate([[5, 6]], 9, logprobs=True)
        assert all(os.sched_getaffinity(thread.id) == {cores[1]} for thread in processes[1].threads())
        engines = [each.native_id for each in threading.enumerate() if each.name == "anyshard engine"]
        assert {cores[0]} in map(os.sched_getaffinity, engines)
        assert min(llm._client.info.expected) > 0
    assert os.sched_getaffinity(0) == before
