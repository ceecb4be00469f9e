"""What `generate` and `plan` make of a model's config and tokenizer."""

import json

import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast

from tests.families.configs import tiny_config
from tests.tiny import save_with_tokenizer, tiny_model


def update(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def answer(run, folder, prompt="hello"):
    code, text, errors = run("generate", folder, "--prompt", prompt, "--max-new-tokens", 12)
    assert code == 0, errors
    return text.removesuffix("\n")


def test_yarn_stretches_the_context(run, tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 16, "rope_theta": 10000.0}
    save_with_tokenizer(tmp_path, max_position_embeddings=16, rope_parameters=rope)
    assert len(answer(run, tmp_path, "x" * 30)) == 12
    assert "context holds 64" in run("generate", tmp_path, "--prompt", "x" * 70)[2]


def test_an_answer_ends_at_a_stop_string_and_at_the_tokenizers_end_token(run, tmp_path):
    text = answer(run, save_with_tokenizer(tmp_path))
    last = next(character for character in text if character != text[0])
    update(tmp_path / "generation_config.json", stop_strings=[last])
    assert answer(run, tmp_path) == text[: text.index(last) + 1] != text
    update(tmp_path / "generation_config.json", stop_strings=None)
    update(tmp_path / "tokenizer_config.json", eos_token=last)
    assert answer(run, tmp_path) == text[: text.index(last)]


def test_a_completion_keeps_its_first_space(run, tmp_path):
    model = tiny_model(eos_token_id=None)
    model.save_pretrained(tmp_path)
    words = ["a", *(f"w{number}" for number in range(100))]
    tokenizer = Tokenizer(models.WordLevel({f"▁{word}": number for number, word in enumerate(words)}))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(tmp_path)
    expected = model.generate(torch.tensor([[5, 6]]), max_new_tokens=12)[0]
    assert "w4 w5" + answer(run, tmp_path, "w4 w5") == tokenizer.decode(expected.tolist())


@pytest.mark.parametrize("model_type", ["whisper", "bert"])
def test_encoders_are_not_causal_language_models(model_type, run, tmp_path):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    code, _, errors = run("generate", tmp_path, "--prompt", "hello")
    assert code == 1 and "not a causal language model" in errors


def test_plan_shows_how_each_block_is_split(run, tmp_path):
    tiny_config("jamba").save_pretrained(tmp_path)
    code, text, _ = run("plan", tmp_path, "--shares", "3,1", "--bits", 4)
    ways = {line.split()[0]: line for line in text.splitlines() if line.startswith("model.")}
    assert code == 0
    assert "style" in ways["model.layers.*.feed_forward.experts.gate_up_proj"]
    assert "gathered" in ways["model.layers.*.mamba.in_proj"]
    assert "whole" in ways["model.layers.*.feed_forward.router"] and "routes tokens" in text
