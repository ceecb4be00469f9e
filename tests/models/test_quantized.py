import copy
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, DynamicCache

import anyshard as ash
from anyshard.convert.formats.folder import ModelFolder
from anyshard.hf.fast_path import forward as decoding
from anyshard.quality.quantizing import write_quantized
from anyshard.spec.widths import Widths
from tests.decoder.models import ordinary
from tests.marks import slow_except
from tests.paths import DATA
from tests.ranks import on
from tests.tiny import FAMILIES, padded_batch, tiny_model


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """As on the hub: half precision, several files, and tied weights left out."""
    root = tmp_path_factory.mktemp("models")
    for family in FAMILIES:
        dtype = torch.float16 if family == "gpt2" else torch.bfloat16
        tiny_model(family, width=32, intermediate_size=300).to(dtype).save_pretrained(
            root / family, max_shard_size="500KB"
        )
        write_quantized(ModelFolder(root / family), Widths(3, 64), root / f"{family}-3")
    return root


@pytest.mark.parametrize("family", slow_except(FAMILIES, "llama", "phi3", "gpt2"))
@on(4)
def test_loading_equals_transformers_and_quantizing_equals_one_process(family, folders):
    mesh, ids = ash.init(), padded_batch()["input_ids"][:1]
    dense = AutoModelForCausalLM.from_pretrained(folders / family, dtype=torch.float32)
    for where in (mesh, None):
        assert_close(ash.from_pretrained(folders / family, where)(ids).logits, dense(ids).logits, rtol=1e-4, atol=1e-4)
    for group_size in (32, 128, None):
        one = ash.from_pretrained(folders / family, bits=4, group_size=group_size)
        split = ash.from_pretrained(folders / family, mesh, bits=4, group_size=group_size)
        for name, layer in split.named_modules():
            if isinstance(getattr(layer, "kernel", None), ash.QuantizedLinear):
                weight, cut = (
                    one.get_submodule(name).dequantize(),
                    getattr(layer.forward, "outputs", layer.forward.split),
                )
                used = [i for span in cut.used[mesh.get_rank()] for i in range(*span)]
                assert layer.kernel.dequantize().equal(weight[used])
        # torch's attention may round otherwise on fewer heads, which can move an activation to the next int8 value.
        assert (split(ids).logits - one(ids).logits).norm() < 0.02 * one(ids).logits.norm()


@pytest.mark.parametrize("family", FAMILIES)
@on(1, 4)
def test_a_quantized_folder_equals_quantizing_at_load(family, folders):
    mesh, ids = ash.init(), padded_batch()["input_ids"]
    stored, direct = (
        ash.from_pretrained(folders / f"{family}-3", mesh),
        ash.from_pretrained(folders / family, mesh, 3, 64),
    )
    assert stored(ids).logits.equal(direct(ids).logits)


def test_a_version_1_folder_loads():
    expected = ash.load(DATA / "quantized-folder-v1-weights.safetensors")
    model = ash.from_pretrained(DATA / "quantized-folder-v1")
    assert all(model.get_submodule(name).dequantize().equal(weight) for name, weight in expected.items())


@on(2)
def test_a_version_1_folder_with_a_layer_that_the_model_needs_in_floats():
    expected = ash.load(DATA / "quantized-mamba-v1-weight.safetensors")
    for mesh in (None, ash.init()):
        model = ash.from_pretrained(DATA / "quantized-mamba-v1", mesh)
        assert model.backbone.layers[0].mixer.dt_proj.weight.equal(expected)
        assert model(torch.tensor([[5, 6]])).logits.isfinite().all()


def counting_native_calls():
    """A list that gains an entry whenever a call takes the fast path."""
    taken, decode = [], decoding._decode

    def counted(*args):
        taken.append(True)
        return decode(*args)

    return taken, mock.patch.object(decoding, "_decode", counted)


def decoded_logits(model, batch, steps=6):
    """With given tokens, so that one near tie cannot send two runs apart."""
    mask, logits = batch["attention_mask"], []
    with torch.no_grad():
        cache = model(**batch).cache
        for step in range(steps):
            mask = torch.nn.functional.pad(mask, (0, 1), value=1)
            ids = torch.arange(len(mask))[:, None] + step + 5
            logits.append(model(ids, attention_mask=mask, position_ids=mask.sum(1, True) - 1, cache=cache).logits)
    return torch.cat(logits, 1)


def assert_equal_but_for_rounding(found, expected):
    """A last-bit difference now and then moves an activation to the next int8 value, and all that follows."""
    errors = ((found - expected).norm(dim=-1) / expected.norm(dim=-1)).flatten()
    assert errors.min() < 1e-5 and errors.max() < 0.03, errors


@pytest.mark.parametrize(
    "options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 2}, {"do_sample": True, "repetition_penalty": 1.5}]
)
def test_generation_options_get_the_logits_of_one_plain_pass(options, folders):
    model, ids = ash.from_pretrained(folders / "llama", bits=8), torch.tensor([[5, 6, 7, 5, 6]])
    torch.manual_seed(0)
    found = model.generate(ids, max_new_tokens=8, output_logits=True, return_dict_in_generate=True, **options)
    with torch.no_grad():
        expected = model(found.sequences, cache=DynamicCache()).logits[0, 4:-1]
        with ordinary():
            assert (model(found.sequences).logits[0, 4:-1] - expected).norm() < 0.03 * expected.norm()
    beams = found.beam_indices[0] if "num_beams" in options else [0] * len(expected)
    assert torch.stack([logits[beam] for logits, beam in zip(found.logits, beams)]).equal(expected)


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"use_cache": False}])
def test_generation_options_that_the_decoder_cannot_serve(options, folders):
    model, ids = ash.from_pretrained(folders / "llama", bits=8), torch.tensor([[5, 6, 7, 5, 6]])
    found = model.generate(ids, max_new_tokens=8, **options)
    with ordinary():
        assert found.equal(model.generate(ids, max_new_tokens=8, **options))


def test_changes_to_the_model_are_noticed(tmp_path):
    tiny_model().save_pretrained(tmp_path)
    model, batch = copy.deepcopy(ash.from_pretrained(tmp_path, bits=8)), padded_batch()
    layer, handles = model.model.layers[0], []
    model.model.layers[1].self_attn.o_proj.scales.zero_()  # or one token's rounding would reach all later ones
    patched = mock.patch.object(type(layer.mlp), "forward", lambda self, x: x)
    for change, is_native in (
        (lambda: None, True),
        (lambda: setattr(layer.input_layernorm.weight, "data", layer.input_layernorm.weight * 2), True),
        (lambda: handles.append(layer.mlp.up_proj.register_forward_hook(lambda *args: args[2] * 2)), False),
        (lambda: handles.pop().remove(), True),
        (lambda: handles.append(layer.register_forward_hook(lambda *args: args[2] * 2)), False),
        (lambda: handles.pop().remove(), True),
        (lambda: setattr(layer.self_attn, "scaling", 0.1), True),
        (lambda: setattr(model.lm_head, "scales", model.lm_head.scales + 1024), True),
        (patched.start, False),
        (patched.stop, True),
        (lambda: setattr(layer.mlp, "down_proj", torch.nn.Sequential(layer.mlp.down_proj, torch.nn.Tanh())), False),
    ):
        change()
        taken, counting = counting_native_calls()
        with counting:
            found = decoded_logits(model, batch)
        with ordinary():
            assert_equal_but_for_rounding(found, decoded_logits(model, batch))
        assert len(taken) == (6 if is_native else 0)
