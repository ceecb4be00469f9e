"""Input that is huge or broken gets a quick message that names it, in a process whose memory is capped."""

import json
import resource
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest

from tests.tiny import save_with_tokenizer


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("model"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model")


@pytest.fixture(autouse=True)
def memory_cap():
    before = resource.getrlimit(resource.RLIMIT_DATA)
    pages_in_use = int(Path("/proc/self/statm").read_text().split()[5])
    resource.setrlimit(resource.RLIMIT_DATA, (pages_in_use * resource.getpagesize() + (700 << 20), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


def change_config(folder, **entries):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | entries))


def assert_refused(result, message):
    code, text, errors = result
    assert code and not text and message in errors and "ANYSHARD_DEBUG" not in errors, errors


def test_version(run):
    assert run("--version")[:2] == (0, f"anyshard {version('anyshard')}\n")


def test_a_huge_prompt(run, folder, tmp_path):
    with open(path := tmp_path / "prompt", "wb") as file:
        file.truncate(1 << 30)
    assert_refused(run("generate", folder, "--prompt-file", path), f"{path} has more than 16,777,216 bytes")
    assert_refused(run("generate", folder, stdin=b"words " * 2_500_000), "far more tokens than the 128")


def test_too_many_ranks(run, folder):
    assert_refused(run("plan", folder, "--ranks", 10000), "1024")
    assert_refused(run("plan", folder, "--shares", ",".join("1" * 10000)), "the limit is 1024")


@pytest.mark.parametrize("key", ["num_hidden_layers", "num_labels"])
def test_a_config_with_a_huge_count(key, run, folder):
    change_config(folder, **{key: 10**9})
    assert_refused(run("plan", folder), f"config.json sets {key} to 1,000,000,000")


def test_huge_sizes_allocate_nothing(run, folder):
    change_config(folder, intermediate_size=10**8, head_dim=10**9)
    code, text, _ = run("plan", folder, "--ranks", 2)
    assert code == 0 and "50000000" in text
    assert_refused(run("generate", folder, "--prompt", "hello"), "but its config calls for")


@pytest.mark.parametrize(
    "entries",
    [
        {"num_attention_heads": 0},
        {"num_key_value_heads": 0},
        {"hidden_act": "SILU"},
        {"hidden_size": "wide"},
        {"model_type": []},
        {"vocab_size": -1},
        {"num_hidden_layers": -1},
    ],
    ids=str,
)
def test_a_config_with_a_bad_value(entries, run, folder):
    change_config(folder, **entries)
    assert_refused(run("plan", folder), "config.json")


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"])
@pytest.mark.parametrize("content", ['{"version": "1.', "[]", "[" * 100_000], ids=["cut", "list", "deep"])
def test_a_broken_json_file(name, content, run, folder):
    (folder / name).write_text(content)
    assert_refused(run("generate", folder, "--prompt", "hello"), str(folder / name))


def test_a_link_to_nowhere(run, folder):
    (path := folder / "generation_config.json").unlink()
    path.symlink_to("missing")
    assert_refused(run("generate", folder, "--prompt", "hello"), f"{path} is a link to missing")


def test_a_huge_json_file(run, folder):
    with open(folder / "config.json", "ab") as file:
        file.truncate(1 << 30)
    assert_refused(run("plan", folder), "config.json has 1,073,741,824 bytes")
