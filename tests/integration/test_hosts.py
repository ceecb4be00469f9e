"""Two hosts, each a network namespace with a /dev/shm of its own."""

import json
import os
import secrets
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import pairwise

import psutil
import pytest

from tests.integration import elastic_job
from tests.paths import ROOT
from tests.tiny import save_with_tokenizer


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True, capture_output=True)


@pytest.fixture
def hosts():
    names = [f"anyshard-{secrets.token_hex(4)}" for _ in range(2)]
    with ExitStack() as stack:
        try:
            for name in names:
                ip(f"netns add {name}")
                stack.callback(ip, f"netns delete {name}")
            ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs iproute2, and the right to make network namespaces")
        for i, name in enumerate(names):
            ip(
                f"-n {name} address add 10.0.0.{i + 1}/24 dev wire",
                f"-n {name} link set wire up",
                f"-n {name} link set lo up",
            )

        def torchrun(index, runner, program, timeout=20, interface="wire", **variables):
            environment = os.environ | {"GLOO_SOCKET_IFNAME": interface, "HF_HUB_OFFLINE": "1"} | variables
            environment["ANYSHARD_TIMEOUT"] = str(timeout)
            host = ["ip", "netns", "exec", names[index], "sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]
            command = [*host, sys.executable, "-m", "torch.distributed.run", *runner.split(), *map(str, program)]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
            process = stack.enter_context(subprocess.Popen(command, env=environment, **pipes))
            stack.callback(process.terminate)
            return process

        def start(*programs, ranks=(1, 1), **options):
            """One torchrun on each host."""
            runner = "--nnodes 2 --node-rank {} --nproc-per-node {} --master-addr 10.0.0.1"
            return [torchrun(i, runner.format(i, ranks[i]), each, **options) for i, each in enumerate(programs)]

        start.torchrun = torchrun
        start.plug_in = lambda: ip(f"-n {names[1]} link set wire up")
        start.unplug = lambda: ip(f"-n {names[1]} link set wire down")
        start.names = names
        yield start


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("model"))


def generate(folder, *more):
    return ["-m", "anyshard", "generate", folder, "--prompt", "hello", "--max-new-tokens", 9, *more]


@pytest.mark.slow
def test_generate_gives_one_processs_text(hosts, folder):
    """The host's name stands for no address of theirs, so they find the interface by the route to the master."""
    first, second = hosts(generate(folder), generate(folder), ranks=(2, 1), interface="")
    alone = subprocess.run([sys.executable, *map(str, generate(folder))], capture_output=True, text=True, check=True)
    text, errors = first.communicate(timeout=120)
    assert (first.returncode, second.wait(60), text) == (0, 0, alone.stdout), errors


@pytest.mark.slow
def test_a_wrong_interface_is_named_on_both_hosts(hosts, folder):
    for process in hosts(generate(folder), generate(folder), interface="lo"):
        _, errors = process.communicate(timeout=120)
        assert "(127.0.0.1) cannot reach rank 1 on the host" in errors and "set GLOO_SOCKET_IFNAME" in errors


@pytest.mark.slow
@pytest.mark.parametrize("differs", ["bits", "weights"])
def test_hosts_that_differ_are_caught_at_the_start(differs, hosts, folder, tmp_path):
    other = generate(folder, "--bits", 4) if differs == "bits" else generate(save_with_tokenizer(tmp_path, seed=1))
    for process in hosts(generate(folder), other):
        text, errors = process.communicate(timeout=120)
        assert process.returncode and not text and "error: the ranks disagree on" in errors and differs in errors


@pytest.mark.slow
def test_the_example_trains_and_a_lost_host_is_an_error(hosts, folder, tmp_path):
    (tmp_path / "text").write_text("some text\nand a little more\n")
    example = ROOT / "examples" / "finetune.py"
    program = [
        example,
        tmp_path / "text",
        "--model",
        folder,
        "--steps",
        10**6,
        "--save-every",
        2,
        "--checkpoint",
        tmp_path / "state",
    ]
    first, _ = hosts(program, program)
    assert [first.stdout.readline().split(":")[0] for _ in range(3)] == ["step 1", "step 2", "step 3"]
    hosts.unplug()
    _, errors = first.communicate(timeout=60)
    # The cut may find the rank in a small collective, on our sockets, or in a large one, on gloo.
    assert "(10.0.0.2) did not join a collective within 20 seconds" in errors or "Timed out" in errors
    assert first.returncode and (tmp_path / "state" / "anyshard.manifest").exists()


ASK = """
import json, sys, urllib.request
body = json.dumps({"model": "m", "prompt": "hello", "max_tokens": int(sys.argv[1]), "ignore_eos": True, "stream": True})
for line in urllib.request.urlopen("http://127.0.0.1:8000/v1/completions", body.encode()):
    print(line.decode().removeprefix("data: ").strip(), flush=True)
"""


def ask(hosts, tokens):
    command = ["ip", "netns", "exec", hosts.names[0], sys.executable, "-c", ASK, str(tokens)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)


def kill(torchrun):
    for process in (*psutil.Process(torchrun.pid).children(), torchrun):
        process.kill()


def line_with(text, stream):
    return next(line for line in stream if text in line)


@pytest.mark.parametrize(
    ("split", "fault", "idle_seconds"),
    [
        ("layers", "cut", 0),
        pytest.param("layers", "kill", 40, marks=pytest.mark.slow),
        pytest.param("tensor", "cut", 40, marks=pytest.mark.slow),
        pytest.param("tensor", "kill", 0, marks=pytest.mark.slow),
    ],
)
def test_a_lost_host_is_named_within_15_seconds_and_an_idle_one_is_kept(split, fault, idle_seconds, hosts, tmp_path):
    folder = save_with_tokenizer(tmp_path, max_position_embeddings=10**6)
    serve = ["-m", "anyshard", "serve", folder, "--bits", 8, "--split", split, "--served-model-name", "m"]
    first, second = hosts(serve, serve, timeout=20 if idle_seconds else 1800)
    line_with("listening on", first.stderr)
    time.sleep(idle_seconds)
    with ask(hosts, 10**5) as client:
        assert "choices" in client.stdout.readline()
        if fault == "cut":
            hosts.unplug()
        else:
            kill(second)
        start = time.monotonic()
        message = json.loads(line_with('"error"', client.stdout))["error"]["message"]
    cause = "has not answered for 10 seconds" if fault == "cut" else "has ended, or was killed"
    assert "rank 1 on the host" in message and f"(10.0.0.2) {cause}" in message
    assert f"(10.0.0.2) {cause}" in line_with("error: ", first.stderr)
    if fault == "cut":
        assert f"(10.0.0.1) {cause}" in line_with("error: ", second.stderr)
    assert time.monotonic() - start < 15 and first.wait(30)


def undisturbed(folder, steps):
    return {step: loss for step, _, loss in elastic_job.train(folder, steps)}


@pytest.mark.slow
def test_training_goes_on_without_a_killed_host_and_takes_it_back(hosts, on_ranks, tmp_path):
    def start(index):
        runner = "--nnodes 1:2 --max-restarts 9 --rdzv-backend c10d --rdzv-endpoint 10.0.0.1:29400 --rdzv-id job "
        runner += f"--local-addr 10.0.0.{index + 1} --rdzv-conf is_host={1 - index},last_call_timeout=1"
        program = [elastic_job.__file__, tmp_path / "run"]
        return hosts.torchrun(index, runner, program, timeout=1800, TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")

    def read_until(ranks):
        """Until there have been some saves on this many ranks."""
        seen = 0
        while seen < 3 * elastic_job.SAVE_EVERY:
            line = first.stdout.readline()
            assert line, first.stderr.read()
            reports.append(tuple(map(float, line.split())))
            seen += reports[-1][1] == ranks

    first, second, reports = start(0), start(1), []
    read_until(ranks=2)
    hosts.unplug()  # as when the power fails, and no connection is closed
    kill(second)
    read_until(ranks=1)
    hosts.plug_in()
    second = start(1)
    read_until(ranks=2)
    (tmp_path / "run" / "stop").touch()
    assert (first.wait(60), second.wait(60)) == (0, 0)

    steps = [step for step, _, _ in reports]
    (expected,) = on_ranks(1, undisturbed, tmp_path / "alone", max(steps))
    assert [loss for _, _, loss in reports] == pytest.approx([expected[step] for step in steps], rel=1e-9)
    # A save that is still under way in the background is lost too.
    assert all(-2 * elastic_job.SAVE_EVERY < later - earlier <= 1 for earlier, later in pairwise(steps))
