import io
import subprocess
import sys

import pytest
from tokenizers import Tokenizer, decoders, models
from transformers import AutoConfig, PreTrainedTokenizerFast

from anyshard.cli import main
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("modèle de poche")
    tiny_model().save_pretrained(path)
    tokenizer = Tokenizer(models.BPE({chr(27 + i) if i else "\n": i for i in range(101)}, []))
    tokenizer.decoder = decoders.Fuse()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(path)
    return path


@pytest.fixture
def run(monkeypatch, capfd):
    def call(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["anyshard", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        capfd.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, *capfd.readouterr()

    return call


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
        ["0", "6", "2", "96", "76"],
        ["1", "2", "1", "32", "25"],
    ]


def test_a_closed_output_ends_quietly(folder):
    command = [sys.executable, "-m", "anyshard", "generate", folder, "--prompt", "hello", "--ranks", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        process.stdout.close()
        errors = process.stderr.read()
    assert process.returncode and "Traceback" not in errors and "Exception" not in errors
