"""Folders and state dicts of a quantized mixture. The first release left its experts in floats."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

import anyshard as ash
from tests.paths import DATA
from tests.ranks import on

pytestmark = pytest.mark.parametrize("name", ["float-experts-v1", "quantized-experts-v1"])


def assert_gives_the_stored_logits(model, name, tolerance=1e-5):
    found, expected = model(torch.tensor([[5, 6, 7]])).logits, ash.load(DATA / f"{name}.safetensors")["logits"]
    assert (found - expected).norm() < tolerance * expected.norm()


@on(2)
def test_a_folder(name):
    assert_gives_the_stored_logits(ash.from_pretrained(DATA / name), name)
    # The split cuts through a block of activations, which are then rounded with other scales.
    assert_gives_the_stored_logits(ash.from_pretrained(DATA / name, ash.init()), name, tolerance=0.02)


@pytest.mark.filterwarnings("ignore:left in floats")
@pytest.mark.parametrize("in_place", [False, True])
def test_a_state_dict(name, in_place):
    model = ash.quantize(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(DATA / name)).eval(), 4)
    if in_place:
        ash.load(DATA / f"{name}.safetensors", into={"state": model, "logits": None})
    else:
        model.load_state_dict(ash.load(DATA / f"{name}.safetensors")["state"])
    assert_gives_the_stored_logits(model, name)
