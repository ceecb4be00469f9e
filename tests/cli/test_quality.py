"""`quantize --calibrate`, widths on the command line, and `eval`."""

import json
import os
import signal
import subprocess
import sys
from unittest import mock

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import anyshard as ash
from anyshard.convert.calibration.workspace import Workspace
from anyshard.quality.evaluation import default_texts
from tests.families.compare import random_model
from tests.marks import slow_cases
from tests.quant.layers import relative_error
from tests.tiny import save_with_tokenizer

CALIBRATE = ("--bits", 3, "--calibrate", "--tokens", 1024)
KILLED_AT_THE_SIXTH_MATRIX = """
import os, signal
from anyshard.cli import main
from anyshard.convert.calibration.workspace import Workspace
from tests.marks import slow_cases

saved, save_weight = [], Workspace.save_weight

def save_or_die(*args):
    saved.append(save_weight(*args))
    if len(saved) == 6:
        os.kill(os.getpid(), signal.SIGKILL)

Workspace.save_weight = save_or_die
main()
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("model"), family="qwen2")


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "some text.txt"
    path.write_text(default_texts()["prose"][:20_000], encoding="utf-8")
    return path


def scores(run, *arguments):
    code, output, errors = run("eval", *arguments, "--json", "--tokens", 512)
    assert code == 0, errors
    return json.loads(output)


def test_eval_agrees_with_transformers(run, folder, text):
    found = scores(run, folder, "--bits", 4, "--text", text, "--context", 64)
    ids = torch.tensor(AutoTokenizer.from_pretrained(folder)(text.read_text()).input_ids[:512]).view(8, 64)
    dense, small = AutoModelForCausalLM.from_pretrained(folder), ash.from_pretrained(folder, bits=4)
    with torch.no_grad():
        expected, own = (each(ids, labels=ids) for each in (dense, small))
    p, q = (torch.distributions.Categorical(logits=each.logits[:, :-1]) for each in (expected, own))
    assert found["tokens"] == 8 * 63 and found["bytes"] == sum(each.nbytes for each in small.state_dict().values())
    assert found["perplexity"] == pytest.approx(float(own.loss.exp()), rel=1e-3)
    assert found["against"]["perplexity"] == pytest.approx(float(expected.loss.exp()), rel=1e-5)
    assert found["kl"] == pytest.approx(float(torch.distributions.kl_divergence(p, q).mean()), rel=1e-2)
    assert found["top_token_agreement"] == pytest.approx(float((p.mode == q.mode).float().mean()), abs=0.01)


def test_eval_prints_a_table_and_needs_no_reference(run, folder):
    header, small, dense = run("eval", folder, "--bits", 8, "--tokens", 100)[1].splitlines()
    assert "same top token" in header and "8 bits" in small and "float" in dense
    assert scores(run, folder)["kl"] is None and scores(run, folder, "--against", folder)["kl"] == 0


def test_calibrating_loses_less_than_the_default(run, folder, text, tmp_path):
    losses = []
    for name, options in {"default": ("--bits", 3), "own": CALIBRATE, "given": (*CALIBRATE, "--text", text)}.items():
        code, _, errors = run("quantize", folder, *options, "-o", tmp_path / name)
        assert code == 0 and ("calibrating: 100%" in errors) == (name != "default"), errors
        assert not list((tmp_path / name).glob(".*"))
        losses.append(scores(run, tmp_path / name, "--against", folder, "--text", text)["kl"])
    assert losses[2] < losses[1] < losses[0]


@pytest.mark.parametrize("model_type", ["mixtral", "gpt2", *slow_cases("gpt_oss", "llama4_text", "mamba", "xlnet")])
def test_other_kinds_of_layers_calibrate(run, model_type, tmp_path):
    dense = random_model(model_type)
    dense.save_pretrained(tmp_path / "float")
    assert (
        run("quantize", tmp_path / "float", "--bits", 6, "--calibrate", "--tokens", 100, "-o", tmp_path / "small")[0]
        == 0
    )
    ids = torch.arange(5, 45)[None]
    default, calibrated = ash.from_pretrained(tmp_path / "float", bits=6), ash.from_pretrained(tmp_path / "small")
    errors = [relative_error(each(ids).logits, dense(ids).logits) for each in (calibrated, default)]
    assert errors[0] != errors[1] and errors[0] < 1.5 * errors[1]


def test_an_output_layer_that_is_tied_to_the_embedding_is_calibrated(run, tmp_path):
    dense = random_model("gpt2")
    with torch.no_grad():  # so that the layer's inputs lie mostly along one direction
        dense.transformer.ln_f.bias.normal_(std=10)
    dense.save_pretrained(tmp_path / "float")
    assert run("quantize", tmp_path / "float", *CALIBRATE, "-o", tmp_path / "small")[0] == 0
    default, calibrated = ash.from_pretrained(tmp_path / "float", bits=3), ash.from_pretrained(tmp_path / "small")
    ids = torch.arange(5, 45)[None]
    x, rows = dense.transformer(ids).last_hidden_state, dense.transformer.wte(ids)
    logits = [relative_error(x @ each.lm_head.dequantize().T, dense.lm_head(x)) for each in (calibrated, default)]
    embeddings = [relative_error(each.transformer.wte(ids), rows) for each in (calibrated, default)]
    assert logits[0] < 0.6 * logits[1] and embeddings[0] < 1.3 * embeddings[1]


@pytest.mark.slow
def test_a_killed_calibration_resumes_and_gives_the_same_files(run, folder, tmp_path):
    output, command = tmp_path / "resumed", ["quantize", folder, *CALIBRATE, "-o"]
    script = [sys.executable, "-c", KILLED_AT_THE_SIXTH_MATRIX, *map(str, command), output]
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads())}
    assert subprocess.run(script, env=environment, timeout=200).returncode == -signal.SIGKILL
    with mock.patch.object(Workspace, "save_weight", side_effect=KeyboardInterrupt):
        assert run(*command, output)[0] == 130
    assert "unfinished calibration" in run("quantize", folder, "-o", output)[2]
    assert "unfinished calibration" in run("generate", output, "--prompt", "hello")[2]
    assert "differs in the number of tokens" in run(*command, output, "--tokens", 99)[2]
    other = save_with_tokenizer(tmp_path / "other", family="qwen2", seed=1)
    assert "differs in the model's weights" in run("quantize", other, *CALIBRATE, "-o", output)[2]

    stored = (output / ".anyshard-calibration").glob("?" * 32 + ".safetensors")
    next(stored).write_bytes(b"cut short")
    with mock.patch.object(Workspace, "save_weight", autospec=True, side_effect=Workspace.save_weight) as saving:
        code, _, errors = run(*command, output)
    assert code == 0 and "writing text" not in errors and saving.call_count == 15 - 5
    assert run(*command, tmp_path / "whole")[0] == 0
    assert (output / "anyshard.json").read_text() == (tmp_path / "whole" / "anyshard.json").read_text()


def test_widths_by_layer_and_by_size(run, folder, tmp_path):
    widths = ("--bits", 3, "--layer-bits", "*.v_proj=8", "--layer-bits", "lm_head = 4")
    assert run("quantize", folder, *widths, "-o", tmp_path / "named")[0] == 0
    assert run("plan", tmp_path / "named") == run("plan", folder, *widths)
    assert "at 8 bits, and not at 7" in run("plan", tmp_path / "named", "--layer-bits", "*.v_proj=7")[2]
    assert run("quantize", folder, "--size", "0.1MB", "-o", tmp_path / "sized")[0] == 0
    assert 97_000 < scores(run, tmp_path / "sized")["bytes"] <= 100_000
    prompt = ("--prompt", "hello", "--max-new-tokens", 6)
    assert run("generate", tmp_path / "sized", *prompt)[:2] == run("generate", folder, "--size", "100 kB", *prompt)[:2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--size", "big"), "such as 700MB"),
        (("--size", "1kB"), "takes at least"),
        (("--size", "1GB", "--bits", 4), "not both"),
        (("--layer-bits", "lm_head"), "a pattern and a width"),
        (("--layer-bits", "lm_head=9"), "from 1 to 8"),
        (("--layer-bits", "v_proj=8"), "no layer to quantize is named 'v_proj'"),
        (("--text", __file__), "need --calibrate"),
        (("--calibrate", "--text", "no such file"), "no such file"),
        (("--calibrate", "--text", os.devnull), "the text is empty"),
        (("--calibrate", "--size", "1kB"), "takes at least"),
    ],
)
def test_bad_options_leave_nothing(options, message, run, folder, tmp_path):
    code, _, errors = run("quantize", folder, *options, "-o", tmp_path / "small")
    assert code == 1 and message in errors and not list(tmp_path.iterdir())


def test_eval_refuses_what_cannot_be_compared(run, folder, tmp_path):
    other = save_with_tokenizer(tmp_path / "other", vocab_size=120)
    assert "different vocabularies" in run("eval", folder, "--against", other)[2]
    (tmp_path / "short").write_text("a")
    assert "too few tokens" in run("eval", folder, "--text", tmp_path / "short")[2]
