"""A converted model runs without torch or transformers."""

import subprocess
import sys

import pytest

import anyshard as ash
from anyshard.convert.formats.opening import find_model
from anyshard.quality.quantizing import write_quantized
from anyshard.spec.widths import Widths
from tests.paths import DATA
from tests.server.servers import Server, save_model

PROGRAM = """
import sys, psutil, anyshard as ash
with ash.LLM(sys.argv[1], **eval(sys.argv[2])) as llm:
    options = {"max_new_tokens": 9, "response_format": {"type": "json_object"}}
    print(llm.chat([{"role": "user", "content": "hi"}], **options).tokens)
    assert not any("libtorch" in each.path for rank in psutil.Process().children() for each in rank.memory_maps())
assert not {"torch", "transformers"} & set(sys.modules)
"""


def python(*arguments):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, timeout=100, input="")
    assert done.returncode == 0, done.stderr
    return done


def imports_in(log):
    return {line.rpartition("|")[2].strip() for line in log.splitlines() if line.startswith("import time:")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    ash.LLM(path := save_model(tmp_path_factory.mktemp("model"), "llama"), bits=4).close()
    return path


def test_on_any_ranks_and_from_a_quantized_folder(folder, tmp_path, monkeypatch):
    splits = {}, {"shares": (2, 0, 1), "draft_model": str(folder)}, {"ranks": 2, "split": "layers", "shares": "auto"}
    answers = {python("-c", PROGRAM, folder, {"bits": 4, "cache_bytes": 10**7} | each).stdout for each in splits}
    write_quantized(find_model(folder), Widths(4), tmp_path / "quantized")
    monkeypatch.setenv("ANYSHARD_CACHE", str(tmp_path / "empty"))
    assert answers == {python("-c", PROGRAM, tmp_path / "quantized", {}).stdout}


@pytest.mark.parametrize(
    "command", ["generate MODEL --bits 4 --ranks 2 --prompt hi", "chat MODEL --bits 4", "cache", "--help"]
)
def test_the_commands(command, folder):
    imported = imports_in(
        python("-X", "importtime", "-m", "anyshard", *command.replace("MODEL", str(folder)).split()).stderr
    )
    assert "typer" in imported and not {"torch", "transformers"} & imported


@pytest.mark.parametrize(("family", "barred"), [("llama", {"torch", "transformers"}), ("qwen3", {"torch"})])
def test_the_server(family, barred, tmp_path):
    """transformers' parser reads a model's own tool calls."""
    ash.LLM(save_model(tmp_path / "model", family), bits=4).close()
    with Server(tmp_path / "log", tmp_path / "model", "--bits", 4, launcher=("-X", "importtime")) as server:
        assert server.chat(max_tokens=3).usage.completion_tokens == 3
    assert "fastapi" in imports_in(server.log) and not barred & imports_in(server.log)


def test_a_stored_folder_with_version_1_of_the_spec():
    program = (
        "import sys, anyshard; print(anyshard.LLM(sys.argv[1]).generate('hello', 8)[0].tokens, 'torch' in sys.modules)"
    )
    model = ash.from_pretrained(path := DATA / "model-spec-v1")
    ids = find_model(path).tokenizer()("hello", return_tensors="pt").input_ids
    assert python("-c", program, path).stdout == f"{model.generate(ids, max_new_tokens=8)[0, 5:].tolist()} False\n"
