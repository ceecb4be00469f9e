"""`anyshard serve` on two hosts of one core each, against one such host, with the 1.7B model at 4 bits.

python -m benchmarks.hosts [near] [poor] [unequal] [expected]
"""

import itertools
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import psutil

from anyshard.planning.costs import BATCH_REQUESTS, CONTEXT_TOKENS, PROMPT_TOKENS, Speeds
from benchmarks.contenders import quantized_folder
from benchmarks.network import DISTANT, NEAR, Link, on_host, two_hosts
from benchmarks.timing import interleaved, print_table

_LOADS = ["1 request", f"{BATCH_REQUESTS} requests", f"Prompt of {PROMPT_TOKENS:,}"]
_ports = itertools.count(20000)


class Setup(NamedTuple):
    flags: str
    link: Link | None = NEAR  # None for one host
    sockets: bool = True
    is_pinned: bool = True


_AUTO = Setup("--shares auto")
_ALONE = {"One host": _AUTO._replace(link=None)}


class Server:
    """Its answers are kept, to be compared with those of the others."""

    def __init__(self, port: int, log: str) -> None:
        self._url, self.log = f"http://127.0.0.1:{port}/v1/completions", log
        self._starts = itertools.count(1000)  # no two prompts start alike, so nothing is reused
        self.answers: list[object] = []

    def complete(self, prompts: list[list[int]], tokens: int) -> None:
        body = {"model": "m", "prompt": prompts, "max_tokens": tokens, "temperature": 0, "logprobs": 0}
        data = json.dumps(body | {"ignore_eos": True}).encode()
        with urllib.request.urlopen(
            urllib.request.Request(self._url, data, {"content-type": "application/json"})
        ) as reply:
            self.answers += [each["logprobs"] for each in json.load(reply)["choices"]]

    def decode(self, requests: int, tokens: int) -> None:
        """After the first time, the prompts are in the cache."""
        self.complete([list(range(start, start + CONTEXT_TOKENS)) for start in range(100, 100 + requests)], tokens)

    def read_prompt(self, length: int) -> None:
        start = next(self._starts)
        self.complete([list(range(start, start + length))], 1)

    @property
    def expected(self) -> Speeds | None:
        found = re.search(r"tokens/s: (\S+) for one request, (\S+) for many, (\S+) for", self.log)
        return Speeds(*map(float, found.groups())) if found else None

    @property
    def choice(self) -> str:
        """Such as "layers: 0-10, 11-23", or "tensor: 16, 16 heads"."""
        parts = ", ".join(re.findall(r"^ +\d +(\S+)", self.log, re.M))
        return f"layers {parts}" if "rank  layers" in self.log else f"heads {parts}" if parts else ""


def _commands(hosts: list[str], setup: Setup, command: str) -> list[list[str]]:
    """For each host, what runs one of anyshard's commands on the model."""
    name, *flags = f"{command} --cache-size 1.1GB {setup.flags}".split()
    module = ["-m", "anyshard", name, str(quantized_folder("1.7B")), *flags]
    if setup.link is None:
        return [on_host(hosts, 0, [sys.executable, *module]) if setup.is_pinned else [sys.executable, *module]]
    meeting = f"--nnodes 2 --master-addr {setup.link.subnet}.1 --master-port {next(_ports)}".split()
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting]
    return [on_host(hosts, index, [*torchrun, "--node-rank", str(index), *module]) for index in range(2)]


def _kill_family(pid: int) -> None:
    with suppress(psutil.NoSuchProcess):
        for process in (*psutil.Process(pid).children(), psutil.Process(pid)):
            process.kill()


@contextmanager
def _running(hosts: list[str], setup: Setup, command: str, until: str) -> Iterator[str]:
    """Gives what the command has printed, once that includes `until`."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": (setup.link or NEAR).interface}
    environment["ANYSHARD_SOCKETS"] = str(int(setup.sockets))
    with ExitStack() as stack, tempfile.NamedTemporaryFile() as file:
        processes = []
        for each in _commands(hosts, setup, command):
            processes.append(stack.enter_context(subprocess.Popen(each, env=environment, stdout=file, stderr=file)))
            stack.callback(_kill_family, processes[-1].pid)
        deadline = time.monotonic() + 300
        while until not in (log := Path(file.name).read_text()):
            if time.monotonic() > deadline or any(each.poll() for each in processes):
                raise RuntimeError(log)
            time.sleep(0.5)
        yield log


@contextmanager
def serving(hosts: list[str], setup: Setup) -> Iterator[Server]:
    port = next(_ports)
    with _running(hosts, setup, f"serve --no-speculation --served-model-name m --port {port}", "listening on") as log:
        yield Server(port, log)


def planned(hosts: list[str], setup: Setup) -> Speeds:
    """What `anyshard plan` expects now."""
    with _running(hosts, setup, "plan", "chosen") as log:
        (figures,) = re.findall(r"(\S+) +(\S+) +(\S+) +chosen", log)
    return Speeds(*map(float, figures))


def measure(servers: Mapping[str, Server], rounds: tuple[int, int, int] = (9, 5, 3)) -> dict[str, Speeds]:
    """It raises unless all give the same tokens and log-probabilities. `rounds` has a number for each load."""

    def rates(method: str, *args: int, tokens: int, rounds: int, warms_up: bool = True) -> list[float]:
        runs = {name: partial(getattr(server, method), *args) for name, server in servers.items()}
        return [tokens / seconds for seconds in interleaved(runs, rounds, warms_up).values()]

    one = rates("decode", 1, 32, tokens=32, rounds=rounds[0])
    batch = rates("decode", BATCH_REQUESTS, 12, tokens=12 * BATCH_REQUESTS, rounds=rounds[1])
    prompt = rates("read_prompt", PROMPT_TOKENS, tokens=PROMPT_TOKENS, rounds=rounds[2], warms_up=False)
    first, *others = servers.values()
    assert all(server.answers == first.answers for server in others)
    return {name: Speeds(*speeds) for name, *speeds in zip(servers, one, batch, prompt)}


def compare(hosts: list[str], setups: Mapping[str, Setup]) -> None:
    """Ratios are to the first. Each takes 4 GB while it waits for its turn, so a table has at most five."""
    with ExitStack() as stack:
        servers = {name: stack.enter_context(serving(hosts, setup)) for name, setup in setups.items()}
        speeds = measure(servers)
    base, rows = next(iter(speeds.values())), []
    for name, own in speeds.items():
        cells = [f"{speed:.1f} ({speed / other:.2f})" for speed, other in zip(own, base)]
        expected = servers[name].expected
        ratios = ", ".join(f"{guess / speed:.2f}" for guess, speed in zip(expected or (), own))
        rows.append([name, servers[name].choice, *cells, f"{own.overall / base.overall:.2f}", ratios])
    print_table(["Tokens per second", "Each host's", *_LOADS, "Overall", "Expected / measured"], rows)


def near_hosts(hosts: list[str]) -> None:
    setups = {"`tensor`": Setup("--split tensor"), "`layers`": Setup("--split layers"), "`auto`": _AUTO}
    compare(hosts, _ALONE | setups | {"One host with both cores": Setup("", None, is_pinned=False)})


def poor_links(hosts: list[str]) -> None:
    setups = {"2 ms, `layers`": Setup("--split layers", DISTANT), "2 ms, `auto`": _AUTO._replace(link=DISTANT)}
    compare(hosts, _ALONE | setups | {"No delay, `tensor` on gloo": Setup("--split tensor", sockets=False)})


@contextmanager
def _second_at_half_speed(hosts: list[str]) -> Iterator[None]:
    with subprocess.Popen(on_host(hosts, 1, [sys.executable, "-c", "while True: pass"])) as busy:
        try:
            yield
        finally:
            busy.kill()


def unequal_hosts(hosts: list[str]) -> None:
    with _second_at_half_speed(hosts):
        for split, more in ("tensor", _ALONE), ("layers", {}):
            tried = {f"`{split}`, {first}:1": Setup(f"--split {split} --shares {first},1") for first in (1.5, 2, 3)}
            compare(hosts, {"Half speed, `auto`": _AUTO} | tried | more)


def _expected_over_measured(hosts: list[str], setup: Setup) -> list[str]:
    """Planning and serving take turns, so that both meet the machine in the same state."""
    ratios = []
    with serving(hosts, setup) as server:
        server.decode(BATCH_REQUESTS, 1)
        for _ in range(5):
            expected = planned(hosts, setup)
            (measured,) = measure({"": server}, rounds=(1, 1, 1)).values()
            ratios.append([guess / speed for guess, speed in zip(expected, measured)])
    return [f"{statistics.median(each):.2f} ({min(each):.2f} to {max(each):.2f})" for each in zip(*ratios)]


def expectations(hosts: list[str]) -> None:
    rows = [["No delay", *_expected_over_measured(hosts, _AUTO)]]
    rows.append(["2 ms", *_expected_over_measured(hosts, _AUTO._replace(link=DISTANT))])
    with _second_at_half_speed(hosts):
        rows.append(["Half speed", *_expected_over_measured(hosts, _AUTO)])
    print_table(["Expected / measured, in turns", *_LOADS], rows)


CASES = {"near": near_hosts, "poor": poor_links, "unequal": unequal_hosts, "expected": expectations}

if __name__ == "__main__":
    quantized_folder("1.7B")
    with two_hosts() as names:
        for case in sys.argv[1:] or CASES:
            CASES[case](names)
