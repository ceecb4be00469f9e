"""A part of the sweep that covers each mechanism, and each family that has a file of its own."""

import pytest

from anyshard.models.families import all_families
from tests.families.compare import LARGEST_PART, check, save
from tests.families.configs import MODEL_TYPES
from tests.families.sweep import PAGE
from tests.marks import slow_except

# For each, what it covers, and whether it has layers that are split by heads, and experts.
CASES = {
    "mixtral": ("renamed, merged and stacked weights", True, True),
    "gpt_oss": ("sinks, and transposed experts with biases and interleaved gates", True, True),
    "deepseek_v3": ("latent attention and shared experts", True, True),
    "qwen3_5_moe": ("a multimodal checkpoint, delta nets and gated attention", True, True),
    "olmoe": ("norms across heads", True, True),
    "glm4": ("a fused MLP", True, False),
    "gemma3": ("a vision tower that AutoModelForCausalLM would keep", True, False),
    "gemma4_text": ("shared keys, and heads of two sizes", True, True),
    "gpt_neox": ("a layer that is fused head by head", True, False),
    "llama4_text": ("experts that take every token", True, True),
    "nemotron_h": ("experts without gates", None, True),
    "mamba": ("weights that the model's code reads", False, False),
    "bloom": ("gathered outputs alone", False, False),
    "diffllama": ("parameters that are not made on the meta device", None, False),
    "olmo": ("no float parameter left at 8 bits", True, False),
}


@pytest.mark.parametrize("model_type", slow_except(CASES, "mixtral", "gpt_neox", "mamba"))
def test_a_family_matches_transformers(model_type, on_ranks, tmp_path):
    save(model_type, tmp_path, **{"tie_word_embeddings": True} if model_type == "olmo" else {})
    result, (_, has_heads, has_experts) = on_ranks(3, check, tmp_path)[0], CASES[model_type]
    assert result.layers == (model_type != "gemma4_text")
    assert result.largest_part <= LARGEST_PART
    assert has_heads in (None, result.heads) and result.experts == has_experts


def test_the_manual_lists_every_family():
    text = PAGE.read_text()
    assert [name for name in MODEL_TYPES if f"| `{name}` |" not in text] == []
    assert "**fails**" not in text


def test_every_family_with_a_file_is_in_the_sweep():
    assert all_families().keys() <= set(MODEL_TYPES)


@pytest.mark.slow
def test_bloom_keeps_in_floats_the_layers_that_its_config_makes_it_read(on_ranks, tmp_path):
    save("bloom", tmp_path, slow_but_exact=True, pretraining_tp=2)
    assert on_ranks(3, check, tmp_path)[0].float_share > 0.3
