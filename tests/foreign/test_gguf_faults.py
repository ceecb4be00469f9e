"""Files that are cut, damaged or false, or that need what anyshard lacks."""

import random
import struct
import tracemalloc

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type

import anyshard as ash
from anyshard.convert.formats.gguf.gguf_header import read_header
from anyshard.convert.formats.gguf.vocabulary import Vocabulary
from anyshard.convert.formats.opening import find_model
from anyshard.hf.pretrained import load_model
from anyshard.spec.widths import Widths
from tests.foreign.files import rewrite_gguf

ONES = np.ones(32, np.float32)


@pytest.fixture
def path(tmp_path):
    return rewrite_gguf("llama", tmp_path / "model.gguf", [Type.Q4_0])


def overwrite(path, after, skipped, value):
    data = bytearray(path.read_bytes())
    start = data.index(after) + len(after) + skipped
    data[start : start + len(value)] = value
    path.write_bytes(data)


def test_a_file_that_is_cut_anywhere(path):
    data = path.read_bytes()
    for length in [0, 3, 4, 20, *range(100, len(data), 997), len(data) - 33]:
        path.write_bytes(data[:length])
        with pytest.raises(ash.CheckpointError, match="model.gguf is (cut short|not a GGUF file)"):
            ash.from_pretrained(path)


@pytest.mark.parametrize(
    ("after", "skipped", "value", "message"),
    [
        (b"GGUF", 0, struct.pack("<I", 9), "version 9"),
        (b"GGUF", 0, struct.pack(">I", 3), "big-endian"),
        (b"GGUF", 4, struct.pack("<Q", 1 << 60), "claims .* tensors"),
        (b"GGUF", 12, struct.pack("<Q", 1 << 60), "claims .* settings"),
        (b"GGUF", 20, struct.pack("<Q", 1 << 40), "header would take"),
        (b"tokenizer.ggml.tokens", 8, struct.pack("<Q", 1 << 50), "items in a list"),
        (b"tokenizer.ggml.tokens", 16, struct.pack("<Q", (1 << 64) - 1), "header would take"),
        (b"tokenizer.ggml.scores", 8, struct.pack("<Q", 1 << 20), "header would take"),
        (b"tokenizer.ggml.scores", 4, struct.pack("<I", 9), "header is not valid"),
        (b"token_embd.weight", 0, struct.pack("<I", 1 << 30), "header would take"),
        (b"token_embd.weight", 4, struct.pack("<Q", 33), "token_embd.weight cannot be Q4_0"),
        (b"token_embd.weight", 12, struct.pack("<Q", 1 << 61), "does not start where token_embd.weight ends"),
        (b"token_embd.weight", 20, struct.pack("<I", Type.Q8_0), "does not start where token_embd.weight ends"),
        (b"token_embd.weight", 20, struct.pack("<I", 999), "token_embd.weight .* type number 999"),
        (b"token_embd.weight", 24, struct.pack("<Q", 1 << 63), "does not start where"),
    ],
)
def test_a_false_number_in_the_header(path, after, skipped, value, message):
    overwrite(path, after, skipped, value)
    tracemalloc.start()
    with pytest.raises(ash.CheckpointError, match=message):
        ash.from_pretrained(path)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**7


@pytest.mark.filterwarnings("ignore")
def test_any_damage_to_the_header_is_a_value_error_that_names_the_file(path):
    data, rng, refused = path.read_bytes(), random.Random(0), 0
    length = min(each.offset for each in read_header(path).tensors.values())
    for _ in range(300):
        damaged = bytearray(data)
        damaged[rng.choice([rng.randrange(1000), length - rng.randrange(2000)])] ^= 1 << rng.randrange(8)
        path.write_bytes(damaged)
        try:
            find_model(path).config()
        except ValueError as error:
            refused += 1
            assert "model.gguf" in str(error)
    assert refused > 100


@pytest.mark.parametrize(
    ("changes", "extra", "message"),
    [
        ({"general.architecture": "rwkv7"}, {}, "architecture 'rwkv7'"),
        ({"general.type": "adapter"}, {}, "is not a model"),
        ({"prism.hadamard.version": 1}, {}, "transform acts on activations"),
        ({"llama.rope.scale_linear": 2.0}, {"rope_freqs.weight": ONES[:4]}, "by a tensor too"),
        ({"llama.block_count": 10**9}, {}, "1,000,000,000 layers"),
        ({"llama.block_count": 3}, {}, "lacks .* model.layers.2"),
        ({"llama.block_count": 1}, {}, "no place for its tensor blk.1"),
        ({"llama.feed_forward_length": 2**30}, {}, "gate_proj.weight has shape"),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0"),
        ({"llama.attention.head_count_kv": [1, 2]}, {}, "one positive number"),
        ({"llama.attention.causal": False}, {}, "attention.causal is False"),
        ({"llama.rope.dimension_count": 4}, {}, "rope.dimension_count is 4"),
        ({"llama.rope.scaling.type": "new"}, {}, "rope scaling is 'new'"),
        ({"llama.rope.freq_base": float("nan")}, {}, "freq_base is nan"),
        ({"llama.rope.freq_base": 0.0}, {}, "freq_base is 0.0"),
        ({"llama.expert_count": -1}, {}, "expert_count is -1"),
        ({"llama.embedding_length": None}, {}, "lacks the setting llama.embedding_length"),
        ({}, {"blk.0.attn_q_norm.weight": ONES}, "no place for its tensor blk.0.attn_q_norm.weight"),
        ({}, {"rope_freqs.weight": ONES}, "rope_freqs.weight of 4 values"),
        ({}, {"output_norm.weight": ONES.astype(np.int32)}, "output_norm.weight .* is I32"),
        ({}, {"output_norm.weight": None}, "lacks 1 weight"),
    ],
)
def test_a_model_that_cannot_be_run_as_the_file_says(changes, extra, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        ash.from_pretrained(rewrite_gguf("llama", tmp_path / "model.gguf", [Type.Q4_0], changes, extra))


def test_gemma3_gets_no_default_rope(tmp_path):
    changes = {"gemma3.rope.freq_base": None, "gemma3.rope.global.freq_base": 1e6}  # as Ollama names it
    with pytest.raises(ValueError, match="lacks the setting gemma3.rope.freq_base"):
        ash.from_pretrained(rewrite_gguf("gemma3", tmp_path / "model.gguf", (), changes))


@pytest.mark.parametrize(("name", "value"), [("pre", "new"), ("pre", None), ("merges", None), ("token_type", None)])
def test_a_tokenizer_is_not_guessed(name, value, tmp_path):
    with pytest.raises(ValueError, match=f"tokenizer.ggml.{name}"):
        ash.LLM(rewrite_gguf("qwen3", tmp_path / "model.gguf", (), {f"tokenizer.ggml.{name}": value}))


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"tokenizer.ggml.tokens": ["a" * 2000]}, "2,000 characters"), ({"tokenizer.chat_template": 3}, "is not text")],
)
def test_a_tokenizer_that_cannot_be_used(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        find_model(rewrite_gguf("llama", tmp_path / "model.gguf", (), changes)).tokenizer()


def test_a_scale_that_is_not_finite_names_its_layer(path):
    (tensor,) = (each for each in gguf.GGUFReader(path, "r+").tensors if each.name == "blk.1.ffn_up.weight")
    tensor.data[5, :2] = 0xFF
    with pytest.raises(ValueError, match="layers.1.mlp.up_proj: the scales hold NaN"):
        ash.from_pretrained(path)


def test_names_that_are_no_file(path):
    for name in ("model-Q8_0.gguf", "other-Q8_0.gguf", "model.mmproj-Q8_0.gguf", "._model.gguf"):
        (path.parent / name).touch()
    for name, error, message in [
        (path.with_name("absent.gguf"), FileNotFoundError, "absent.gguf does not exist"),
        (path.parent, FileNotFoundError, "To load a GGUF file, name it"),
        (f"{path.parent}:Q2_K", FileNotFoundError, "It has model-Q8_0.gguf, model.gguf, other-Q8_0.gguf"),
        (f"{path.parent}:Q8_0", ValueError, "several files"),
    ]:
        with pytest.raises(error, match=message):
            ash.from_pretrained(name)


def test_a_setting_that_cannot_be_applied_is_an_error(tmp_path):
    ash.from_pretrained(rewrite_gguf("llama", tmp_path / "a.gguf", (), {"llama.expert_group_count": 0}))
    with pytest.raises(ValueError, match="cannot apply: llama.attention.clamp_kqv"):
        ash.from_pretrained(rewrite_gguf("llama", tmp_path / "b.gguf", (), {"llama.attention.clamp_kqv": 8.0}))


def test_a_file_that_is_replaced_after_its_header_was_read(path, tmp_path):
    model = find_model(path)
    model.config()
    rewrite_gguf("llama", tmp_path / "other.gguf", [Type.Q4_0]).rename(path)
    with pytest.raises(ash.CheckpointError, match="changed while it was being read"):
        load_model(lambda: model, None, Widths(), None, None)


@pytest.mark.parametrize("start", ["", "{{ bos_token }}"])
def test_a_chat_starts_with_one_bos_token_if_the_file_asks_for_one(tmp_path, start):
    changes = {"tokenizer.ggml.add_bos_token": True, "tokenizer.chat_template": start + " {{ messages[0].content }} \n"}
    tokenizer = find_model(rewrite_gguf("llama", tmp_path / "model.gguf", (), changes)).tokenizer()
    assert (
        tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == f"{tokenizer.bos_token} a "
    )


def test_an_answer_ends_at_the_tokens_that_llama_cpp_ends_at():
    tokens = {"tokenizer.ggml.tokens": ["a", "<|fim_pad|>", "<|repo_name|>", "</s>"]}
    assert Vocabulary(tokens).end_ids() == [1, 2]
    assert Vocabulary(tokens | {"general.architecture": "phi3"}).end_ids() == [1, 2, 3]
