"""Files with random changes. Each gives the right model, or an error that names it."""

import json
import random
import shutil
from contextlib import contextmanager

import peft
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import anyshard as ash
from anyshard.convert.formats.gguf.gguf_header import read_header
from anyshard.convert.formats.opening import find_model
from tests.foreign.files import logits_of, packed_weights, rewrite_gguf
from tests.foreign.samples import ARCHITECTURES, FOLDERS, GGUF_DATA, IDS, TEXTS
from tests.paths import DATA
from tests.tiny import tiny_model

pytestmark = pytest.mark.filterwarnings("ignore")
NAME = "the-fuzzed-model"
GGUF_VALUES = [0, 1, 2, 3, -1, 64, 2**31 - 1, 0.0, 0.5, 1e30, float("nan"), True, False, "a", [1], [0, 2], [0.5], ["a"]]
JSON_VALUES = [*GGUF_VALUES, None, 4, 8, 16, 32, 10**30, "", "..", "a\0", "a" * 300, [], {}, [[]], {"a": 1}, {"a": {}}]
# Those that only some files have.
GGUF_SETTINGS = [
    *("attention.key_length", "attention.scale", "attention.sliding_window", "attention.sliding_window_pattern"),
    *("attention.rope_pattern", "expert_count", "final_logit_softcapping", "rope.dimension_count"),
    *("rope.scaling.factor", "rope.scaling.original_context_length", "rope.scaling.yarn_beta_fast"),
]
OTHER_GGUF_KEYS = [
    *("general.sampling.penalty_repeat", "split.no", "split.count", "split.tensors.count"),
    *("tokenizer.ggml.suppress_tokens", "tokenizer.ggml.add_bos_token", "tokenizer.chat_template.tool_use"),
]


@contextmanager
def errors_must_name_the_model():
    try:
        yield
    except (ValueError, OSError) as error:
        assert NAME in str(error)


def change_json(value, rng):
    """Removes or replaces one item, at any depth."""
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if value[key] and isinstance(value[key], (dict, list)) and rng.random() < 0.8:
        change_json(value[key], rng)
    elif rng.random() < 0.2:
        del value[key]
    else:
        value[key] = rng.choice(JSON_VALUES)


def change_json_file(path, rng, part=None):
    content = json.loads(path.read_text())
    change_json(content[part] if part else content, rng)
    path.write_text(json.dumps(content))


def require_a_working_gguf_model(path):
    with errors_must_name_the_model():
        assert logits_of(ash.from_pretrained(path), IDS).isfinite().all()
        tokenizer = find_model(path).tokenizer()
        assert all(tokenizer(list(TEXTS)).input_ids)


def gguf_bytes(folder, rng):
    path = rewrite_gguf(rng.choice(list(ARCHITECTURES)), folder / NAME, [Type.Q4_0])
    data, length = bytearray(path.read_bytes()), min(each.offset for each in read_header(path).tensors.values())
    # The vocabulary, in the middle, is most of the header.
    place = rng.choice([rng.randrange(4, 1000), length - rng.randrange(1000), rng.randrange(4, length)])
    data[place] = rng.choice([data[place] ^ 1 << rng.randrange(8), rng.randrange(256)])
    path.write_bytes(data)
    require_a_working_gguf_model(path)


def gguf_settings(folder, rng):
    name = rng.choice(list(ARCHITECTURES))
    metadata = read_header(GGUF_DATA / f"{name}.gguf").metadata
    keys = [key for key in metadata if not key.startswith(("GGUF.", "general."))] + OTHER_GGUF_KEYS
    keys += [f"{metadata['general.architecture']}.{each}" for each in GGUF_SETTINGS]
    changes = {rng.choice(keys): rng.choice([None, *GGUF_VALUES])}
    require_a_working_gguf_model(rewrite_gguf(name, folder / NAME, rng.choice([(), [Type.Q4_0]]), changes))


def require_the_same_weights(folder, rng, filename, part=None):
    def weights():
        model = ash.from_pretrained(folder)
        return dict(model.named_parameters()) | packed_weights(model)

    expected = weights()
    change_json_file(folder / filename, rng, part)
    with errors_must_name_the_model():
        assert_close(weights(), expected, atol=0, rtol=0)


def quantization_configs(folder, rng):
    original = rng.choice(sorted(each for each in FOLDERS.iterdir() if each.name != "float"))
    require_the_same_weights(shutil.copytree(original, folder / NAME), rng, "config.json", "quantization_config")


def quantized_indexes(folder, rng):
    original = rng.choice(sorted(DATA.glob("*/anyshard.json"))).parent
    require_the_same_weights(shutil.copytree(original, folder / NAME), rng, "anyshard.json")


def safetensors_indexes(folder, rng):
    tiny_model(num_hidden_layers=1).save_pretrained(folder / NAME, max_shard_size="60kB")
    require_the_same_weights(folder / NAME, rng, "model.safetensors.index.json")


def save_adapter(path, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, **options)
    torch.manual_seed(0)
    peft.get_peft_model(AutoModelForCausalLM.from_pretrained(FOLDERS / "float"), config).save_pretrained(path)


def adapter_configs(folder, rng):
    save_adapter(folder / NAME)
    change_json_file(folder / NAME / "adapter_config.json", rng)
    with errors_must_name_the_model():
        ours = ash.from_pretrained(FOLDERS / "float", adapter=folder / NAME)
        base = AutoModelForCausalLM.from_pretrained(FOLDERS / "float", dtype=torch.float32)
        theirs = peft.PeftModel.from_pretrained(base, folder / NAME)
        assert_close(ours(IDS).logits, theirs(IDS).logits, atol=1e-4, rtol=1e-4)


TARGETS = [gguf_bytes, gguf_settings, quantization_configs, quantized_indexes, safetensors_indexes, adapter_configs]


@pytest.mark.parametrize("target", TARGETS)
def test_random_changes(target, tmp_path):
    for seed in range(6):
        (folder := tmp_path / str(seed)).mkdir()
        target(folder, random.Random(seed))


@pytest.mark.parametrize(
    ("key", "value", "message"), [("zero_point", "", "true or false"), ("group_size", 10**30, "too large")]
)
def test_a_format_in_the_index_that_the_kernels_cannot_take(key, value, message, tmp_path):
    index = shutil.copytree(DATA / "quantized-folder-v1", tmp_path / NAME) / "anyshard.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | {key: value}))
    with pytest.raises(ash.CheckpointError, match=f"anyshard.json is damaged.* {message}"):
        ash.from_pretrained(index.parent)


def test_an_adapter_that_fails_as_it_is_merged_is_named(tmp_path):
    save_adapter(tmp_path, lora_alpha=float("nan"))
    with pytest.raises(ValueError, match="the adapter .* cannot be used.*NaN"):
        ash.from_pretrained(FOLDERS / "float", adapter=tmp_path)


def test_an_adapter_that_changes_the_base_weights_is_refused(tmp_path):
    save_adapter(tmp_path, kasa_config={})
    with pytest.raises(ValueError, match="the adapter .* cannot be used.*KaSA"):
        ash.from_pretrained(FOLDERS / "float", adapter=tmp_path)
