import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from transformers import AutoConfig

import anyshard as ash
from tests.paths import DATA
from tests.tiny import save_with_tokenizer, tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("modèle de poche"))


@pytest.mark.slow
def test_a_seed_gives_one_sample_on_any_ranks(run, folder):
    def sample(*extra):
        code, text, _ = run("generate", folder, "--prompt", "hello", "--temperature", 1, "--max-new-tokens", 12, *extra)
        assert code == 0
        return text

    assert sample("--seed", 1) == sample("--seed", 1, "--shares", "3,0,1") != sample("--seed", 2)


def test_a_prompt_may_come_from_a_file_or_a_pipe(run, folder, tmp_path):
    command = ("generate", folder, "--max-new-tokens", 9)
    expected = run(*command, "--prompt", "one\ntwo")[:2]
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / "prompt").write_bytes(data := "one\r\ntwo\r\n".encode(encoding))
        assert run(*command, "--prompt-file", tmp_path / "prompt")[:2] == run(*command, stdin=data)[:2] == expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--bits", "9"], "--bits"),
        (["--ranks", "0"], "--ranks"),
        (["--group-size", "7"], "multiple of 32"),
        (["--shares", "1,x"], "--shares takes"),
        (["--shares", "1,2", "--ranks", "3"], "3 ranks"),
        (["--dtype", "int8"], "dtype must be"),
        (["--prompt", " "], "empty"),
        (["--prompt", "x" * 200, "--ranks", "2"], "200 tokens, and the model's context holds 128"),
    ],
)
def test_bad_arguments_get_one_message(run, folder, arguments, message):
    code, text, errors = run("generate", folder, "--prompt", "hello", *arguments)
    assert code and not text and errors.count(message) == 1 and "Traceback" not in errors


def test_unknown_and_unsupported_models_get_one_message(run, tmp_path):
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    for model, message in [(tmp_path / "missing", "neither a folder nor"), (tmp_path, "not a causal language model")]:
        code, _, errors = run("generate", model, "--prompt", "hello", "--ranks", 2)
        assert code == 1 and message in errors and errors.count("\n") == 1


def test_plan_needs_only_a_config(run, tmp_path):
    tiny_model(heads=8, kv_heads=2, intermediate_size=128).config.save_pretrained(tmp_path)
    code, text, _ = run("plan", tmp_path, "--shares", "3,1", "--bits", 4)
    assert code == 0
    assert [line.split()[:5] for line in text.splitlines()[1:]] == [
        ["0", "6", "2", "96", "80"],
        ["1", "2", "1", "32", "21"],
    ]


@pytest.mark.slow
def test_a_closed_output_ends_quietly(folder):
    command = [sys.executable, "-m", "anyshard", "generate", folder, "--prompt", "hello", "--ranks", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode == 141 and "Traceback" not in errors and "Exception" not in errors


def test_a_quantized_folder_is_self_contained_and_verified(run, folder, tmp_path):
    output, command = tmp_path / "small", ("--prompt", "hello", "--max-new-tokens", 9)
    code, _, errors = run("quantize", folder, "--bits", 5, "-o", output)
    assert code == 0 and "converting: 100%" in errors and list(tmp_path.iterdir()) == [output]
    assert run("generate", output, *command)[:2] == run("generate", folder, "--bits", 5, *command)[:2]
    assert run("plan", output)[1] == run("plan", folder, "--bits", 5)[1]
    assert "not an empty folder" in run("quantize", folder, "-o", output)[2]
    assert "quantized already" in run("quantize", output, "-o", tmp_path / "again")[2]
    assert "holds 5-bit weights" in run("generate", output, "--bits", 4, *command)[2]
    assert "every byte matches" in run("inspect", output, "--verify")[1]
    largest = max(output.glob("*.safetensors"), key=lambda path: path.stat().st_size)
    data = bytearray(largest.read_bytes())
    data[len(data) // 2] ^= 1
    largest.write_bytes(data)
    assert f"{largest.name} is damaged" in run("generate", output, *command)[2]
    assert f"{largest.name} is damaged" in run("inspect", output, "--verify")[2]


def test_inspect_lists_and_verifies(run, tmp_path):
    ash.save({"weights": torch.ones(1000)}, path := tmp_path / "file")
    code, text, _ = run("inspect", path, "--verify")
    assert code == 0 and text.splitlines()[1].split() == ["weights", "float32", "(1000,)", "whole", "4", "kB"]
    assert "dim 0: 2 + 2 + 2" in run("inspect", DATA / "sharded-v1", "--verify")[1]
    path.write_bytes(path.read_bytes()[:-100] + bytes(100))
    assert run("inspect", path)[0] == 0
    code, _, errors = run("inspect", path, "--verify")
    assert code == 1 and "weights does not match" in errors


def test_quantize_runs_again_after_a_stop_while_it_moves_its_files(run, folder, tmp_path):
    output, move = tmp_path / "small", Path.replace

    def fill_the_disk(path, target):
        if path.name == "anyshard.json":
            shutil.copytree(output, tmp_path / "killed")
            raise OSError("no space left")
        return move(path, target)

    with mock.patch.object(Path, "replace", fill_the_disk):
        assert "no space left" in run("quantize", folder, "-o", output)[2]
    assert not output.exists()
    (own := tmp_path / "killed" / "notes.txt").touch()
    assert "not an empty folder" in run("quantize", folder, "-o", tmp_path / "killed")[2]
    own.unlink()
    assert run("quantize", folder, "--bits", 3, "-o", tmp_path / "killed")[0] == 0
    assert run("inspect", tmp_path / "killed", "--verify")[0] == 0


def test_inspect_lists_an_adapter(run, tmp_path):
    ash.save({"lora_A.weight": torch.ones(2, 3)}, tmp_path / "adapter_model.safetensors")
    assert "1 tensors, 24 B" in run("inspect", tmp_path)[1]
