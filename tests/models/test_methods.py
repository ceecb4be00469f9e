"""The format that a language model gets, and what it does with the formats of earlier releases."""

import json
import shutil

import pytest

import anyshard as ash
from anyshard.cli import app
from tests.paths import DATA
from tests.quant.layers import relative_error
from tests.ranks import on, saved_for_all
from tests.tiny import padded_batch, save_with_tokenizer, tiny_model

IDS = padded_batch()["input_ids"][:1]
pytestmark = pytest.mark.filterwarnings("ignore:.*has no fast path")
SIZES = {"heads": 3, "kv_heads": 1, "width": 64, "intermediate_size": 440}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_tokenizer(tmp_path_factory.mktemp("llama"), **SIZES)


def formats_of(model):
    layers = [each for each in model.modules() if isinstance(each, ash.QuantizedLinear)]
    return {(each.method, each.bits, each.group_size) for each in layers}


def logits(model):
    """Of the last token, from the native decoder if the model has one."""
    return model.generate(IDS, max_new_tokens=1, output_logits=True, return_dict_in_generate=True).logits[0][0]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"bits": 4}, {("trellis", 4, 128), ("uniform", 6, 128)}),
        ({"bits": 2, "method": "trellis"}, {("trellis", 2, 128), ("trellis", 4, 128)}),
        ({"bits": 4, "method": "uniform"}, {("uniform", 4, 128), ("uniform", 6, 128)}),
        ({"bits": 4, "group_size": 32}, {(None, 4, 32), (None, 6, 32)}),
        ({"bits": 8, "group_size": None}, {(None, 8, None)}),
        ({"bits": 8, "group_size": 128, "method": "uniform"}, {("uniform", 8, 128)}),
        ({"bits": 1}, {(None, 1, 32), ("trellis", 3, 128)}),
    ],
)
def test_the_settings_choose_the_format(folder, settings, expected):
    assert formats_of(ash.from_pretrained(folder, **settings)) == expected


def test_a_method_needs_bits(folder):
    with pytest.raises(ValueError, match="needs bits"):
        ash.from_pretrained(folder, method="trellis")


def test_narrow_layers_take_a_state_in_other_groups_as_the_rest_do(tmp_path):
    tiny_model(heads=3, kv_heads=1, width=32, intermediate_size=128).save_pretrained(tmp_path)
    model, saved = (ash.from_pretrained(tmp_path, bits=4, group_size=size) for size in ("auto", 64))
    assert {(None, 4, 32), ("trellis", 4, 128)} < formats_of(model)
    model.load_state_dict(saved.state_dict())
    assert logits(model).equal(logits(saved))


def test_a_layer_that_padding_would_make_larger_keeps_groups_of_32(tmp_path):
    tiny_model(heads=3, kv_heads=1, width=32, intermediate_size=96).save_pretrained(tmp_path)
    assert formats_of(ash.from_pretrained(tmp_path, bits=4)) == {(None, 4, 32), (None, 6, 32)}
    assert ("trellis", 4, 128) in formats_of(ash.from_pretrained(tmp_path, bits=4, method="trellis"))


@pytest.mark.parametrize("family", ["llama", "olmo2"])
@on(3)
def test_any_split_gives_the_same_logits(family, tmp_path):
    """The second is not native, so its row layers would otherwise be divided by their inputs."""
    path = saved_for_all(tiny_model(family, **SIZES), tmp_path)
    one, split = ash.from_pretrained(path, bits=4), ash.from_pretrained(path, ash.init(), bits=4, shares=[3, 0, 1])
    assert relative_error(logits(split), logits(one)) <= (1e-5 if family == "olmo2" else 0)


def test_the_native_decoder_agrees_with_the_modules(folder):
    model = ash.from_pretrained(folder, bits=4)
    assert relative_error(logits(model), model(IDS, use_cache=False).logits[0, -1]) < 0.05


def test_layers_that_read_one_input_share_their_column_scales(folder):
    mlp = ash.from_pretrained(folder, bits=4).model.layers[0].mlp
    assert mlp.gate_proj.column_scales.equal(mlp.up_proj.column_scales)


def test_a_default_model_adopts_a_state_in_groups_of_32(folder, tmp_path):
    earlier = ash.from_pretrained(folder, bits=4, group_size=32)
    ash.save(earlier, tmp_path / "state")
    for load in (
        lambda model: ash.load(tmp_path / "state", into=model),
        lambda model: model.load_state_dict(earlier.state_dict()),
    ):
        model = ash.from_pretrained(folder, bits=4)
        logits(model)
        load(model)
        assert logits(model).equal(logits(earlier))


def test_a_folder_keeps_its_method(folder, tmp_path):
    app(["quantize", str(folder), "--method", "uniform", "-o", str(tmp_path / "out")], standalone_mode=False)
    assert logits(ash.from_pretrained(tmp_path / "out")).equal(
        logits(ash.from_pretrained(folder, bits=4, method="uniform"))
    )
    for settings in ({"method": "trellis"}, {"group_size": 32}, {"group_size": 128}):
        for load in (ash.from_pretrained, ash.LLM):
            with pytest.raises(ValueError, match="4-bit uniform weights in groups of 128"):
                load(tmp_path / "out", **settings)


def test_a_version_4_folder_loads():
    stored = DATA / "quantized-folder-v4"
    model, expected = ash.from_pretrained(stored), ash.load(DATA / "quantized-folder-v4-weights.safetensors")
    assert all(model.get_submodule(name).dequantize()[:2].equal(rows) for name, rows in expected.items())
    with ash.LLM(stored) as llm:
        assert llm.generate([IDS[0].tolist()], 1)[0].tokens == [int(logits(model).argmax())]


@pytest.mark.parametrize(("change", "message"), [({"version": 5}, "newer anyshard"), ({"scheme": "e8"}, "'e8'")])
def test_a_folder_from_the_future_is_refused(change, message, tmp_path):
    index = shutil.copytree(DATA / "quantized-folder-v4", tmp_path / "copy") / "anyshard.json"
    index.write_text(json.dumps(json.loads(index.read_text()) | change))
    with pytest.raises((ValueError, ash.CheckpointError), match=message):
        ash.LLM(index.parent)
