"""The pass that chooses column scales as a model loads, and widths by layer."""

import json
import shutil
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, LlamaModel

import anyshard as ash
from anyshard.convert.calibration import recipes, streaming
from anyshard.convert.calibration.sample import sample_ids
from anyshard.convert.formats.folder import ModelFolder
from anyshard.hf.pretrained import load_model
from anyshard.models.language_model import window_length
from anyshard.spec.widths import Widths
from tests.families.compare import random_model
from tests.paths import DATA
from tests.quant.layers import relative_error
from tests.ranks import on
from tests.tiny import padded_batch, save_with_tokenizer, tiny_model

IDS = padded_batch()["input_ids"][:1]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("llama"), width=32, intermediate_size=600)


def widths_of(model):
    return {name: each.bits for name, each in model.named_modules() if isinstance(each, ash.QuantizedLinear)}


def column_scales_of(model):
    return {name: each.float() for name, each in model.state_dict().items() if name.endswith("column_scales")}


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mixtral", "gpt_oss", "mamba"])
def test_the_streamed_pass_measures_what_the_model_in_memory_does(model_type, tmp_path, monkeypatch):
    monkeypatch.setattr(streaming, "LARGE_TABLE", 1)  # so that each layer's other weights come and go too
    dense = random_model(model_type)
    dense.save_pretrained(tmp_path)
    loaded = ash.from_pretrained(tmp_path, bits=4, group_size=32)
    ids = sample_ids(ModelFolder(tmp_path), dense)[None, : window_length(dense.config, 256)]
    expected = column_scales_of(ash.quantize(dense, 4, example_inputs=ids))
    assert expected
    assert_close(column_scales_of(loaded), expected, rtol=2**-7, atol=0)  # one step of bfloat16


def test_threads_dtype_and_the_callers_state_change_nothing(folder):
    states, threads = [], torch.get_num_threads()
    for count, dtype in ((1, None), (3, None), (2, "bfloat16")):
        torch.set_num_threads(count)
        generator = torch.manual_seed(count).get_state()
        with torch.autocast("cpu", enabled=count == 3), torch.inference_mode(count == 2):
            state = ash.from_pretrained(folder, bits=4, dtype=dtype).state_dict()
        assert torch.get_num_threads() == count and torch.get_rng_state().equal(generator)
        states.append({key: each for key, each in state.items() if key.endswith(("codes", "scales"))})
    torch.set_num_threads(threads)
    assert_close(states[1:], [states[0]] * 2, rtol=0, atol=0)


@on(3)
def test_the_first_rank_chooses_for_all_and_its_error_reaches_all(folder):
    mesh, one = ash.init(), ash.from_pretrained(folder, bits=4)
    with mock.patch.object(recipes, "Measurements", None if mesh.get_rank() else recipes.Measurements):
        split = ash.from_pretrained(folder, mesh, bits=4, shares=(0, 1, 2))
    assert relative_error(split(IDS).logits, one(IDS).logits) < 0.02
    with pytest.raises(ValueError, match="no layer to quantize is named 'typo'"):
        ash.from_pretrained(folder, mesh, bits=4, layer_bits={"typo": 8})
    with pytest.raises(ValueError, match="ranks disagree on the format"):
        ash.from_pretrained(folder, mesh, bits=4, layer_bits={"lm_head": 4 + mesh.get_rank()})
    with pytest.raises(ValueError, match="from 1 to 8"):
        ash.from_pretrained(folder, mesh, bits=4, layer_bits={"lm_head": 7 + mesh.get_rank()})


def test_experts_that_the_text_never_reaches_are_sound(tmp_path):
    dense = random_model("gpt_oss")
    for layer in dense.model.layers:
        layer.mlp.router.bias.data[3:] = -1e4
    dense.save_pretrained(tmp_path)
    found = ash.from_pretrained(tmp_path, bits=6).model.layers[1].mlp.experts.down_proj.dequantize()
    errors = [relative_error(*pair) for pair in zip(found, dense.model.layers[1].mlp.experts.down_proj.mT)]
    assert len(errors) > 3 and max(errors) < 0.03


def test_a_model_that_cannot_run_and_a_broken_tokenizer_still_load(folder, tmp_path):
    dense = AutoModelForCausalLM.from_pretrained(folder)
    with (
        mock.patch.object(LlamaModel, "forward", side_effect=KeyError("pixels")),
        pytest.warns(match="not be run.*pixels"),
    ):
        unmeasured = ash.from_pretrained(folder, bits=8)
        with pytest.raises(ValueError, match="not be run.*pixels"):
            load_model(lambda: ModelFolder(folder), None, Widths(size=10**9), None, None)
    (shutil.copytree(folder, tmp_path / "broken") / "tokenizer.json").write_text("{")
    with pytest.warns(match="random ids.*tokenizer.json"):
        untokenized = ash.from_pretrained(tmp_path / "broken", bits=8)
    assert all(relative_error(each(IDS).logits, dense(IDS).logits) < 0.1 for each in (unmeasured, untokenized))


def test_weights_on_a_grid_stay_exact_and_nan_is_named(tmp_path):
    dense = tiny_model()
    weight = dense.model.layers[0].mlp.up_proj.weight.data.sign_().div_(8)
    dense.save_pretrained(tmp_path)
    assert ash.from_pretrained(tmp_path, bits=2).model.layers[0].mlp.up_proj.dequantize().equal(weight)
    weight[50, 3] = torch.nan
    dense.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="layers.0.mlp.up_proj: .*NaN"):
        ash.from_pretrained(tmp_path, bits=2)


def test_the_output_layer_is_wider_unless_a_pattern_says_otherwise(folder):
    assert [ash.from_pretrained(folder, bits=bits).lm_head.bits for bits in (3, 7)] == [5, 8]
    found = widths_of(ash.from_pretrained(folder, bits=3, layer_bits={"*.1.*.k_proj": 8, "*.k_proj": 2, "lm_head": 3}))
    others = {"model.layers.0.self_attn.k_proj": 2, "model.layers.1.self_attn.k_proj": 8}
    assert found == dict.fromkeys(found, 3) | others
    with pytest.raises(ValueError, match="need bits"):
        ash.from_pretrained(folder, layer_bits={"lm_head": 8})


def test_a_size_is_met_and_spent_where_it_matters(tmp_path):
    dense = tiny_model(width=16, intermediate_size=128)
    for parameter in dense.model.layers[0].mlp.down_proj.parameters():
        parameter.data *= 1e-3  # so that this MLP hardly matters
    dense.save_pretrained(tmp_path)

    def load(widths):
        return load_model(lambda: ModelFolder(tmp_path), None, widths, None, None)

    uniform = load(Widths(4))
    chosen = load(Widths(size=uniform.stored_bytes, layer_bits={"*.1.mlp.up_proj": 7}))
    assert 0.98 * uniform.stored_bytes < chosen.stored_bytes <= uniform.stored_bytes
    assert chosen.stored_bytes == sum(each.nbytes for each in chosen.model.state_dict().values())
    widths = widths_of(chosen.model)
    assert (widths["model.layers.0.mlp.up_proj"], widths["model.layers.1.mlp.up_proj"]) == (2, 7)
    errors = [
        relative_error(each.model(IDS).logits, dense(IDS).logits)
        for each in (load(Widths(size=uniform.stored_bytes)), uniform)
    ]
    assert errors[0] < errors[1]
    assert set(widths_of(load(Widths(size=10**9)).model).values()) == {8}
    with pytest.raises(ValueError, match="takes at least"):
        load(Widths(size=1000))


def test_a_state_from_version_1_loads_into_a_model_of_today(tmp_path):
    earlier = ash.from_pretrained(DATA / "quantized-folder-v1")
    AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(DATA / "quantized-folder-v1")).save_pretrained(tmp_path)
    ash.save(earlier, tmp_path / "state")
    for load in (
        lambda model: model.load_state_dict(earlier.state_dict()),
        lambda model: ash.load(tmp_path / "state", into=model),
    ):
        model = ash.from_pretrained(tmp_path, bits=earlier.lm_head.bits, group_size=earlier.lm_head.group_size)
        assert model.lm_head.bits > earlier.lm_head.bits
        load(model)
        assert model(IDS % 20).logits.equal(earlier(IDS % 20).logits)


def test_a_loaded_models_state_fits_one_that_is_quantized_in_memory(folder):
    loaded, other = ash.from_pretrained(folder, bits=4), ash.quantize(AutoModelForCausalLM.from_pretrained(folder))
    other.load_state_dict(loaded.state_dict())
    assert other(IDS).logits.equal(loaded(IDS).logits)


@on(2)
def test_a_version_2_folder_loads():
    expected = ash.load(DATA / "quantized-folder-v2-weights.safetensors")
    one, split = (ash.from_pretrained(DATA / "quantized-folder-v2", mesh) for mesh in (None, ash.init()))
    assert all(one.get_submodule(name).dequantize().equal(weight) for name, weight in expected.items())
    assert relative_error(split(IDS % 20).logits, one(IDS % 20).logits) < 0.02


@pytest.mark.parametrize("change", [{"rotated": False}, {"bits": 8}, {"bits": "3"}])
def test_an_index_that_misstates_a_layer_is_refused(change, tmp_path):
    index_path = shutil.copytree(DATA / "quantized-folder-v2", tmp_path / "copy") / "anyshard.json"
    index = json.loads(index_path.read_text())
    index["layers"]["lm_head"] |= change
    index_path.write_text(json.dumps(index))
    with pytest.raises((ValueError, ash.CheckpointError), match="lm_head|anyshard.json"):
        ash.from_pretrained(index_path.parent)
