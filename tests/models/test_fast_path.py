"""Leaving the fast path is never silent, and no change to a model can make it read the wrong memory."""

import copy
import functools
import warnings
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM, DynamicCache
from transformers.models.glm import modeling_glm
from transformers.models.llama import modeling_llama

import anyshard as ash
from tests.families.configs import tiny_config
from tests.ranks import on
from tests.tiny import FAMILIES, tiny_model

PROMPT = torch.tensor([[5, 6, 7]])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model().save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def warnings_of(model, prompt=PROMPT, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model.generate(prompt, max_new_tokens=4, eos_token_id=None, **options)
    return [str(each.message) for each in caught if "fast path" in str(each.message)]


def quantized(inputs, outputs):
    return ash.QuantizedLinear.from_linear(nn.Linear(inputs, outputs), 8)


@pytest.mark.parametrize("family", FAMILIES)
def test_no_family_warns_by_default(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    model = ash.from_pretrained(tmp_path, bits=8)
    assert warnings_of(model) == warnings_of(model, PROMPT[:, :1]) == warnings_of(model, num_beams=2) == []


@pytest.mark.parametrize(
    ("loading", "generating", "reason"),
    [
        ({}, {"cache_implementation": "static"}, "StaticCache"),
        ({"dtype": "bfloat16"}, {}, "not torch.bfloat16"),
        ({"attn_implementation": "eager"}, {"output_attentions": True, "return_dict_in_generate": True}, "weights"),
    ],
)
def test_a_call_that_it_cannot_serve_warns_once(loading, generating, reason, folder):
    model = ash.from_pretrained(folder, bits=8, **loading)
    (message,) = warnings_of(model, **generating)
    assert reason in message and warnings_of(model, **generating) == []


def test_a_changed_layer_is_named(folder):
    model = ash.from_pretrained(folder, bits=8)
    model.model.layers[1].mlp.register_forward_hook(lambda *_: None)
    (message,) = warnings_of(model)
    assert "layers.1.mlp has a hook" in message


@on(1, 2)
def test_a_change_to_the_config_is_noticed(folder):
    model = ash.from_pretrained(folder, ash.init(), bits=8, attn_implementation="eager")
    assert warnings_of(model) == []
    model.config.output_attentions = True
    with torch.no_grad(), pytest.warns(match="attention weights"):
        assert len(model(PROMPT[:, :1], cache=model(PROMPT).cache).attentions) == 2


@torch.no_grad()
def test_a_config_that_turns_off_the_causal_mask_is_honoured(folder):
    model = ash.from_pretrained(folder, bits=8)
    assert warnings_of(model) == []
    model.config.is_causal = False
    torch.testing.assert_close(model(PROMPT, cache=DynamicCache()).logits, model(PROMPT).logits)
    (message,) = warnings_of(model)
    assert "causal mask" in message


def test_a_family_with_no_spec_warns_as_it_loads(tmp_path):
    AutoModelForCausalLM.from_config(tiny_config("olmo")).save_pretrained(tmp_path)
    with pytest.warns(UserWarning, match="OlmoForCausalLM has no fast path") as caught:
        ash.from_pretrained(tmp_path, bits=8)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("name", ["self_attn.q_proj", "self_attn.o_proj", "mlp.up_proj", "mlp.down_proj"])
@pytest.mark.filterwarnings("ignore:.*fast path")
@torch.no_grad()
def test_a_wider_layer_that_is_swapped_in_after_the_prompt_raises(name, folder):
    model = ash.from_pretrained(folder, bits=8)
    cache, layer = model(PROMPT).cache, model.model.layers[0]
    old = layer.get_submodule(name)
    layer.set_submodule(name, quantized(old.in_features, old.out_features * 64))
    with pytest.raises((RuntimeError, ValueError), match="size|features"):
        model(PROMPT[:, :1], cache=cache)


@torch.no_grad()
def test_a_whole_wider_mlp_stays_on_the_fast_path(folder):
    model = ash.from_pretrained(folder, bits=8)
    cache, mlp = model(PROMPT[:, :2]).cache, model.model.layers[1].mlp
    model(PROMPT[:, 2:], cache=copy.deepcopy(cache))
    mlp.gate_proj, mlp.up_proj, mlp.down_proj = quantized(72, 500), quantized(72, 500), quantized(500, 72)
    with warnings.catch_warnings(action="error"):
        found = model(PROMPT[:, 2:], cache=cache).logits
    torch.testing.assert_close(found, model(PROMPT).logits[:, 2:], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["mlp.up_proj.codes", "mlp.up_proj.bias", "input_layernorm.weight"])
@torch.no_grad()
def test_freed_storage_raises(name, folder):
    model = ash.from_pretrained(folder, bits=8)
    cache = model(PROMPT[:, :1], cache=model(PROMPT).cache).cache
    model.model.layers[0].state_dict(keep_vars=True)[name].untyped_storage().resize_(0)
    for _ in range(2):
        with pytest.raises(ValueError, match="freed"):
            model(PROMPT[:, :1], cache=cache)


@pytest.mark.parametrize("family", ["llama", "mistral"])
@torch.no_grad()
def test_a_freed_cache_raises(family, tmp_path):
    tiny_model(family).save_pretrained(tmp_path)
    model = ash.from_pretrained(tmp_path, bits=8)
    cache = model(PROMPT).cache
    cache.layers[0].values.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        model(PROMPT[:, :1], cache=cache)


@on(2)
def test_a_sharded_bias_is_not_dropped(folder):
    model, mesh = ash.from_pretrained(folder, bits=8), ash.init()
    layer = model.model.layers[0].mlp.up_proj
    with torch.no_grad():
        cache = model(PROMPT).cache
        layer.bias = ash.distribute(layer.bias, mesh, [ash.Shard(0)])
        with pytest.raises(ValueError, match="the bias is a ShardedTensor"):
            layer(torch.ones(72))
        with pytest.raises(ValueError, match="the bias is a ShardedTensor"), pytest.warns(match="up_proj.bias"):
            model(PROMPT[:, :1], cache=cache)


def unrotated(query, key, *args, **kwargs):
    return query, key


def add_dropout(model):
    dropout = model.transformer.h[0].mlp.dropout.train()
    return mock.patch.object(dropout, "p", 1.0)


CHANGES = {
    "rotation": lambda _: mock.patch.object(modeling_llama, "apply_rotary_pos_emb", unrotated),
    "helper": lambda _: mock.patch.object(modeling_llama, "rotate_half", modeling_glm.rotate_half),
    "function of torch": lambda _: mock.patch.object(functional, "silu", functional.relu),
    "attention": lambda _: mock.patch.dict(
        AttentionInterface._global_mapping, sdpa=lambda _, q, *a, **k: (q.transpose(1, 2), None)
    ),
    "class": lambda model: mock.patch.object(modeling_llama.LlamaMLP, "forward", nn.Identity.forward),
    "dropout": add_dropout,
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_decoding_honours_the_changes_that_prompts_do(change, tmp_path):
    tiny_model("gpt2" if change == "dropout" else "llama").save_pretrained(tmp_path)
    model = ash.from_pretrained(tmp_path, bits=8)
    assert warnings_of(model) == []
    with CHANGES[change](model), pytest.warns(match="patched|training mode"):
        found = model(PROMPT[:, 2:], cache=model(PROMPT[:, :2]).cache).logits
        torch.testing.assert_close(found, model(PROMPT).logits[:, 2:], rtol=1e-4, atol=1e-4)


def test_a_patch_from_before_loading_is_noticed(folder):
    patch = functools.wraps(modeling_llama.rotate_half)(lambda x: x)
    with mock.patch.object(modeling_llama, "rotate_half", patch):
        (message,) = warnings_of(ash.from_pretrained(folder, bits=8))
    assert "rotate_half" in message


@pytest.mark.filterwarnings("ignore:.*fast path")
def test_one_token_with_the_positions_of_all(folder):
    model = ash.from_pretrained(folder, bits=8)

    def outcome(is_native):
        with torch.set_grad_enabled(not is_native):
            try:
                return model(
                    PROMPT[:, 2:], cache=model(PROMPT[:, :2]).cache, position_ids=torch.arange(3)[None]
                ).logits.tolist()
            except (RuntimeError, ValueError) as error:
                return str(error)

    assert outcome(is_native=True) == outcome(is_native=False)
