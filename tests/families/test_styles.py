"""The styles that shard a cache, on awkward shares and with the options that change their layers."""

import copy
import warnings

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache

import anyshard as ash
from tests.families.compare import check_floats, random_model
from tests.ranks import on
from tests.tiny import padded_batch, tiny_model

CASES = [
    ("qwen3_5_text", {"attention_bias": True}),
    ("qwen3_next", {}),
    ("gemma3_text", {}),
    ("gemma4_unified_text", {}),
    ("gpt_oss", {}),
    ("glm4_moe", {"use_qk_norm": True, "attention_bias": True}),
    ("olmo2", {}),
    ("olmo3", {"attention_bias": True}),
    ("gpt_neox", {"use_parallel_residual": False}),
    ("deepseek_v2", {"q_lora_rank": None}),
    ("deepseek_v3", {"attention_bias": True}),
]


@pytest.mark.parametrize(("model_type", "changes"), CASES, ids=[case[0] for case in CASES])
@on(4)
def test_ranks_with_no_heads_and_no_columns(model_type, changes):
    dense = random_model(model_type, **changes)
    check_floats(ash.parallelize(copy.deepcopy(dense), ash.init(), (0, 5, 0.01, 2)), dense)


def cached_bytes(model):
    with torch.no_grad():
        layers = model(padded_batch()["input_ids"], use_cache=True).cache.layers
    values = [value for layer in layers for value in vars(layer).values()]
    values += [inner for value in values if isinstance(value, dict) for inner in value.values()]
    return sum(each.nbytes for each in values if isinstance(each, torch.Tensor) and each.is_floating_point())


@pytest.mark.parametrize(
    "model_type", ["qwen3_5_text", "gemma3_text", "gemma4_text", "gpt_oss", "glm4", "olmo2", "olmo3", "gpt_neox"]
)
@on(2)
def test_each_rank_caches_only_its_heads(model_type):
    dense = random_model(model_type)
    assert 0 < cached_bytes(ash.parallelize(copy.deepcopy(dense), ash.init())) <= 0.6 * cached_bytes(dense)


@on(3)
def test_a_static_cache_that_is_filled_in_chunks():
    dense, options = tiny_model(), {"cache_implementation": "static", "prefill_chunk_size": 3, "max_new_tokens": 5}
    model = ash.parallelize(copy.deepcopy(dense), ash.init(), (3, 0, 1))
    assert model.generate(**padded_batch(), **options).equal(dense.generate(**padded_batch(), **options))


@on(3)
def test_a_trained_prefix_of_all_heads():
    def run(model):
        torch.manual_seed(0)
        prefix = torch.randn(2, 2, 3, 3, 4, 8, requires_grad=True)
        logits = model(padded_batch()["input_ids"], cache=DynamicCache([tuple(layer) for layer in prefix])).logits
        return logits, torch.autograd.grad(logits.square().mean(), prefix)

    assert_close(run(ash.parallelize(tiny_model(), ash.init(), (3, 0, 1))), run(tiny_model()), rtol=1e-4, atol=2e-5)


@pytest.mark.parametrize(
    ("model_type", "name"), [("olmo2", "self_attn.q_norm"), ("deepseek_v3", "self_attn.kv_a_proj_with_mqa")]
)
@on(3)
def test_a_later_hook_on_a_module_before_the_region_sees_whole_values(model_type, name):
    ids, dense = padded_batch()["input_ids"], random_model(model_type)
    model = ash.parallelize(copy.deepcopy(dense), ash.init())
    model(ids)
    model = copy.deepcopy(model)
    for each in (model, dense):
        each.model.layers[0].get_submodule(name).register_forward_hook(lambda *args: args[2].flip(-1))
    with warnings.catch_warnings(action="error"):
        assert_close(model(ids).logits, dense(ids).logits, rtol=1e-4, atol=2e-5)
