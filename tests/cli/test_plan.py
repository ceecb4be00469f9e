"""`anyshard plan` for hosts that flags describe."""

import re

import pytest
from transformers import LlamaConfig

HOST = "memory=16GB,read=20GB/s,compute=130G"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    config = LlamaConfig(hidden_size=2048, intermediate_size=8192, num_hidden_layers=24)
    config.save_pretrained(folder := tmp_path_factory.mktemp("config"))
    return folder


def speeds_in(output):
    rows = re.findall(r"^(by \w+|first host alone) +\d+ +(\S+) +(\S+) +(\S+) *(.*?) *$", output, re.M)
    return {name: (*map(float, speeds), remark) for name, *speeds, remark in rows}


def test_it_says_what_another_host_would_buy(run, folder):
    code, output, _ = run("plan", folder, "--bits", 4, "--host", f"count=2,{HOST}", "--latency", "2ms")
    found = speeds_in(output)
    assert not code and found["by layers"][-1] == "chosen" and re.search(r"1 +12-23 ", output)
    assert (
        found["by layers"][0] < found["first host alone"][0]
        and found["by layers"][2] > 1.7 * found["first host alone"][2]
    )
    _, output, _ = run(
        "plan", folder, "--bits=4", "--host", HOST, "--host", HOST, "--latency=9us", "--bandwidth=40Gbit"
    )
    assert speeds_in(output)["by tensor"][-1] == "chosen"


def test_what_is_not_described_is_measured_here(run, folder):
    code, output, _ = run("plan", folder, "--bits", 2, "--cache-size", "1MB", "--host", "here", "--host", "read=7GB")
    first, second = re.findall(r"^host \d +1 +(.+?B) +(.+?B/s) +(.+? G/s)", output, re.M)
    assert not code and second == (first[0], "7 GB/s", first[2])


def test_missing_memory_is_an_error(run, folder):
    code, output, errors = run("plan", folder, "--bits", 4, "--host", "count=2,memory=1GB,read=1GB,compute=1G")
    assert code == 1 and "lacks" in output and re.search(r"does not fit: 3.\d+ GB more free memory", errors)


def test_given_shares_need_no_measuring(run, folder):
    code, output, _ = run("plan", folder, "--shares", "1,0,3", "--split", "layers")
    assert not code and [line.split()[1] for line in output.splitlines()] == ["layers", "0-4", "none", "5-23"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host cores=4", "some of the fields"),
        ("--host read=1GB,read=2GB", "each once"),
        ("--host count=0", "at least 1"),
        ("--host count=2000", "the limit is 1024"),
        ("--host read=0GB", "above 0"),
        ("--host memory=8", "needs a unit"),
        ("--host compute=fast", "such as 300G"),
        ("--host here --latency 2", "such as 0.2ms"),
        ("--host here --bandwidth 1GB", "bits a second"),
        ("--host here --ranks 2", "neither --ranks"),
        ("--host here --shares 1,2", "there are 1 ranks"),
        ("--latency 1ms", "hosts of --host"),
        ("--split rows", '"tensor" or "layers"'),
        ("--ranks many", 'nor "auto"'),
    ],
)
def test_bad_flags(flags, message, run, folder):
    code, _, errors = run("plan", folder, *flags.split())
    assert code and message in errors
