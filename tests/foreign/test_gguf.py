"""Tiny models from llama.cpp's converter, against transformers' logits and llama.cpp's ids."""

import json
import unicodedata
import warnings

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.testing import assert_close
from transformers import AutoTokenizer

import anyshard as ash
from anyshard.convert.formats.opening import find_model
from tests.foreign.files import logits_of, packed_weights, rewrite_gguf, usual_error
from tests.foreign.samples import ARCHITECTURES, GGUF_DATA, IDS, TEXTS, VOCABULARY
from tests.marks import slow_cases
from tests.ranks import on

pytestmark = pytest.mark.filterwarnings("ignore:left in floats", "ignore:.*are widened")
EXACT_TYPES = (Type.Q4_0, Type.Q8_0, Type.Q5_0)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_float_file_is_the_model_that_was_converted(name):
    expected, path = ash.load(GGUF_DATA / f"{name}.safetensors"), GGUF_DATA / f"{name}.gguf"
    with warnings.catch_warnings(action="error"):
        model = ash.from_pretrained(path, attn_implementation="eager")
    assert_close(logits_of(model, IDS)[0, -1], expected["logits"], atol=2e-5, rtol=0)
    tokenizer = find_model(path).tokenizer()
    for index, text in enumerate(TEXTS):
        assert tokenizer(text).input_ids == expected[f"ids {index}"].tolist()
    assert tokenizer.decode(tokenizer(TEXTS[1]).input_ids, skip_special_tokens=True) == TEXTS[1]
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in model.generation_config.eos_token_id


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_quantized_file_keeps_its_values(name, tmp_path, small_slabs):
    types = [Type.MXFP4] if name == "gpt_oss" else EXACT_TYPES
    model = ash.from_pretrained(rewrite_gguf(name, tmp_path / "small.gguf", types))
    floats = ash.from_pretrained(rewrite_gguf(name, tmp_path / "floats.gguf", types, rounds_only=True))
    weights = packed_weights(model)
    assert "model.embed_tokens.weight" in weights and "lm_head.weight" in weights
    assert all(weight.equal(floats.get_parameter(key)) for key, weight in weights.items())
    assert usual_error(logits_of(model, IDS), logits_of(floats, IDS)) < 0.03


@on(3)
@pytest.mark.parametrize("name", ["llama", "qwen3_moe", *slow_cases("llama3", "phi3", "gpt_oss")])
def test_any_split_has_the_same_logits(name, tmp_path):
    mesh = ash.init()
    path = rewrite_gguf(name, tmp_path / f"{mesh.get_rank()}.gguf", [*EXACT_TYPES, Type.Q4_1])
    with warnings.catch_warnings(action="ignore"):
        expected = logits_of(ash.from_pretrained(path), IDS)
        for shares in [(1, 1, 1), (5, 0, 2)]:
            assert logits_of(ash.from_pretrained(path, mesh, shares=shares), IDS).equal(expected)
        by_inputs = ash.from_pretrained(path, mesh, dtype="float64")
        assert usual_error(logits_of(by_inputs, IDS), expected) < 0.03


@on(2)
def test_ranks_with_other_weights_are_refused(tmp_path):
    mesh = ash.init()
    path = rewrite_gguf("llama", tmp_path / f"{mesh.get_rank()}.gguf", [Type.Q4_0])
    gguf.GGUFReader(path, "r+").tensors[0].data[-1, -1] ^= mesh.get_rank()
    with pytest.raises((RuntimeError, ValueError), match="the checksum of"):
        ash.from_pretrained(path, mesh)


def test_parts_are_joined(tmp_path):
    whole = ash.from_pretrained(rewrite_gguf("llama", tmp_path / "whole.gguf", EXACT_TYPES))
    rewrite_gguf("llama", tmp_path / "model-Q4_0.gguf", EXACT_TYPES, split_max_tensors=12, small_first_shard=True)
    parts = sorted(tmp_path.glob("model-*"))
    assert len(parts) == 4
    for name in (parts[0], parts[2], f"{tmp_path}:q4_0"):
        assert logits_of(ash.from_pretrained(name), IDS).equal(logits_of(whole, IDS))
    with pytest.raises(ash.CheckpointError, match="Parts must keep their names"):
        ash.from_pretrained(parts[1].rename(tmp_path / "renamed.gguf"))
    with pytest.raises(FileNotFoundError, match="00002-of-00004.gguf does not exist"):
        ash.from_pretrained(parts[0])


def test_queries_keys_and_values_may_be_fused(tmp_path):
    stored, changes = {each.name: each.data for each in gguf.GGUFReader(GGUF_DATA / "llama.gguf").tensors}, {}
    for key in [key for key in stored if ".attn_q." in key]:
        parts = [key.replace("attn_q", f"attn_{kind}") for kind in "qkv"]
        changes |= dict.fromkeys(parts) | {
            key.replace("attn_q", "attn_qkv"): np.concatenate([stored[each] for each in parts])
        }
    fused = ash.from_pretrained(rewrite_gguf("llama", tmp_path / "fused.gguf", [Type.Q4_0], extra=changes))
    plain = ash.from_pretrained(rewrite_gguf("llama", tmp_path / "plain.gguf", [Type.Q4_0]))
    assert logits_of(fused, IDS).equal(logits_of(plain, IDS))


def test_each_expert_may_have_tensors_of_its_own(tmp_path):
    changes = {}
    for each in gguf.GGUFReader(GGUF_DATA / "mixtral.gguf").tensors:
        if "_exps" in each.name:
            changes[each.name] = None
            changes |= {each.name.replace("_exps", f".{index}"): np.array(x) for index, x in enumerate(each.data)}
    single = ash.from_pretrained(rewrite_gguf("mixtral", tmp_path / "single.gguf", [Type.Q4_0], extra=changes))
    stacked = ash.from_pretrained(rewrite_gguf("mixtral", tmp_path / "stacked.gguf", [Type.Q4_0]))
    assert logits_of(single, IDS).equal(logits_of(stacked, IDS))


def test_the_ambiguous_factor_of_yarn_is_left_out_as_in_llama_cpp(tmp_path):
    path = rewrite_gguf("qwen2", tmp_path / "model.gguf", (), {"qwen2.rope.scaling.yarn_attn_factor": 0.878})
    model = ash.from_pretrained(path)
    assert logits_of(model, IDS).equal(logits_of(ash.from_pretrained(GGUF_DATA / "qwen2.gguf"), IDS))


def test_the_files_rules_for_generating(tmp_path):
    changes = {"general.sampling.penalty_repeat": 1.25, "tokenizer.ggml.suppress_tokens": [7, 10**6]}
    config = ash.from_pretrained(rewrite_gguf("qwen2", tmp_path / "model.gguf", (), changes)).generation_config
    assert (config.repetition_penalty, config.suppress_tokens) == (1.25, [7])


@pytest.mark.parametrize(
    "changes",
    [{"scores": [-1000.0] * VOCABULARY}, dict.fromkeys(["bos_token_id", "eos_token_id", "unknown_token_id"])],
    ids=["no scores", "no special ids"],
)
def test_what_a_sentencepiece_vocabulary_may_lack(changes, tmp_path):
    changes = {f"tokenizer.ggml.{name}": value for name, value in changes.items()}
    ours = find_model(rewrite_gguf("llama", tmp_path / "model.gguf", (), changes)).tokenizer()
    expected, text = find_model(GGUF_DATA / "llama.gguf").tokenizer(), "there is another thing in the other station"
    assert ours(text).input_ids == expected(text).input_ids and ours.eos_token_id == expected.eos_token_id


def test_text_is_normalized_if_the_file_says_so(tmp_path):
    path = rewrite_gguf("qwen3", tmp_path / "model.gguf", (), {"tokenizer.ggml.normalizer.nfc": True})
    tokenizer = find_model(path).tokenizer()
    assert tokenizer(unicodedata.normalize("NFD", TEXTS[1])).input_ids == tokenizer(TEXTS[1]).input_ids


def test_pixtral_takes_digits_one_by_one(tmp_path):
    path = rewrite_gguf("llama3", tmp_path / "model.gguf", (), {"tokenizer.ggml.pre": "pixtral"})
    assert find_model(path).tokenizer().tokenize("123") == ["1", "2", "3"]
    assert len(find_model(GGUF_DATA / "llama3.gguf").tokenizer().tokenize("123")) < 3


def test_a_float_file_can_be_quantized():
    model = ash.from_pretrained(GGUF_DATA / "granitemoe.gguf", bits=8)
    assert usual_error(logits_of(model, IDS)[0, -1], ash.load(GGUF_DATA / "granitemoe.safetensors")["logits"]) < 0.05


@pytest.mark.parametrize("name", ["llama", "qwen2", "phi3", "granitemoe"])
def test_every_command_takes_a_file(name, run, tmp_path):
    path, folder = rewrite_gguf(name, tmp_path / "blob", [Type.Q4_1, Type.Q8_0]), tmp_path / "ours"
    status, out, _ = run("inspect", path)
    assert status == 0 and "blk.0.attn_output.weight" in out and " of Q4_1" in out
    assert run("quantize", path, "-o", folder)[0] == run("inspect", folder, "--verify")[0] == 0
    assert logits_of(ash.from_pretrained(folder), IDS).equal(logits_of(ash.from_pretrained(path), IDS))
    ours, theirs = AutoTokenizer.from_pretrained(folder), find_model(path).tokenizer()
    assert ours(list(TEXTS)).input_ids == theirs(list(TEXTS)).input_ids
    for command, *options in (["plan", "--ranks", 2], ["generate", "--prompt", "hello", "--max-new-tokens", 5]):
        found = run(command, path, *options)[:2]
        assert found[0] == 0 and found == run(command, folder, *options)[:2]
    report = json.loads(run("eval", path, "--against", GGUF_DATA / f"{name}.gguf", "--tokens", 64, "--json")[1])
    assert 0 < report["kl"] < 0.1
    assert "keeps its widths" in run("quantize", path, "--bits", 3, "-o", tmp_path / "other")[2]


def test_a_chat_template_runs_in_the_sandbox(tmp_path):
    template = "{{ cycler.__init__.__globals__.os.mkdir(messages[0].content) }}"
    path = rewrite_gguf("llama", tmp_path / "model.gguf", EXACT_TYPES, {"tokenizer.chat_template": template})
    with ash.LLM(path) as llm, pytest.raises(ValueError, match="unsafe"):
        llm.chat([{"role": "user", "content": str(tmp_path / "escaped")}])
    assert not (tmp_path / "escaped").exists()


def test_an_embedding_of_its_own_is_in_the_state_dict(tmp_path):
    model = ash.from_pretrained(rewrite_gguf("llama", tmp_path / "model.gguf", EXACT_TYPES))
    expected, state = logits_of(model, IDS), {key: each.clone() for key, each in model.state_dict().items()}
    model.model.embed_tokens.table.codes.zero_()
    model.load_state_dict(state)
    assert logits_of(model, IDS).equal(expected)
    assert model.num_parameters() == ash.from_pretrained(GGUF_DATA / "llama.gguf").num_parameters()
    assert model.to(torch.bfloat16).model.embed_tokens(IDS).dtype is torch.bfloat16
