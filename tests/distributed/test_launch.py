import os
import signal
import subprocess
import sys
import time
from types import SimpleNamespace
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

import anyshard as ash
from anyshard.distributed.launch import dumps, loads
from tests.marks import slow_cases


def rank_sum():
    return ash.all_reduce(torch.tensor([ash.init().get_rank() + 1.0]), ash.init()).item()


def test_results_come_in_rank_order_and_ranks_share_the_cores():
    def describe(offset):
        mesh = ash.init()
        sockets = psutil.Process().net_connections("inet")
        addresses = {socket.laddr.ip for socket in sockets}
        return mesh.get_rank() + offset, rank_sum(), torch.get_num_threads(), addresses

    ranks, sums, threads, addresses = zip(*ash.launch(describe, 10, ranks=3, timeout=100))
    assert ranks == (10, 11, 12) and sums == (6, 6, 6)
    assert sum(threads) == max(3, torch.get_num_threads())
    assert set.union(*addresses) <= {"127.0.0.1", "::1"}


def test_a_job_may_name_torch_distributed_and_a_config():
    assert loads(dumps(lambda model: dist.is_available() and model.config))(SimpleNamespace(config=7)) == 7


def test_a_scripts_globals_are_those_of_the_ranks_main_module():
    """That is where torch.compile looks for them."""
    script = vars(sys.modules["__main__"])
    job = eval("lambda: sorted_anew", script)
    with mock.patch.dict(script, sorted_anew=[1, 2]):
        data = dumps(job, is_job=True)
    with mock.patch.dict(script):
        assert loads(data).__globals__ is script and script["sorted_anew"] == [1, 2]


def raises():
    raise KeyError("the cause")


@pytest.mark.parametrize(
    ("fault", "kind", "message"),
    [
        (raises, KeyError, "the cause"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), RuntimeError, "rank 1 was killed by SIGKILL"),
        (lambda: sys.exit(3), RuntimeError, "SystemExit: 3"),
        (lambda: time.sleep(100), TimeoutError, "did not finish"),
        (lambda: None, RuntimeError, "(?i)closed|reset|rank 1"),
    ],
    ids=["raises", "killed", "exits", "stalls", "returns early"],
)
def test_one_failure_ends_all_ranks_and_is_the_reported_cause(fault, kind, message):
    before = set(psutil.Process().children())
    with pytest.raises(kind, match=message):
        ash.launch(
            lambda: fault() if ash.init().get_rank() else rank_sum(),
            ranks=2,
            timeout=5 if kind is TimeoutError else 100,
        )
    assert set(psutil.Process().children()) == before


@pytest.mark.parametrize("sent", [signal.SIGKILL, *slow_cases(signal.SIGINT)])
def test_ranks_end_with_their_caller(sent, tmp_path):
    script = "import anyshard, time; anyshard.launch(lambda: (print('up', flush=True), time.sleep(100)), ranks=2)"
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "env": os.environ | {"TMPDIR": str(tmp_path)}}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, text=True, **pipes) as caller:
        assert "up" in caller.stdout.readline()
        ranks = psutil.Process(caller.pid).children()
        # Ctrl-C goes to the whole process group.
        (os.killpg if sent == signal.SIGINT else os.kill)(caller.pid, sent)
        _, errors = caller.communicate(timeout=20)
    assert errors.count("KeyboardInterrupt") == (sent == signal.SIGINT)
    assert len(ranks) == 2 and all(rank.status() == "zombie" for rank in psutil.wait_procs(ranks, 3)[1])
    assert not list(tmp_path.glob("anyshard-*"))


@pytest.mark.parametrize(
    "runner", [[], ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]]
)
def test_one_program_runs_alone_and_under_torchrun(runner, tmp_path):
    script = tmp_path / "program.py"
    script.write_text(
        "import sys, torch, anyshard as ash\n"
        "x = ash.distribute(torch.arange(5.), ash.init(), [ash.Shard(0)])\n"
        "sys.stdout.write(f'{x.var().item()} {\"transformers\" in sys.modules}\\n')\n"
    )
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(
        [sys.executable, *runner, script], capture_output=True, text=True, timeout=100, env=environment
    )
    assert (done.returncode, done.stdout) == (0, "2.5 False\n" * (2 if runner else 1)), done.stderr


@pytest.mark.parametrize("ranks", [0, -1, 1.5, "2"])
def test_bad_rank_counts(ranks):
    with pytest.raises(ValueError, match="ranks must be"):
        ash.launch(print, ranks=ranks)
