"""Odd `layer_bits` and plans, and random damage to a calibration's files."""

import tempfile
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from anyshard.checkpoint import CheckpointError
from anyshard.convert.calibration.workspace import Workspace
from anyshard.hf.tp_plan import make_plan
from anyshard.models.matrices import matrices_to_quantize, requested_formats
from anyshard.quant import QuantFormat, quantize_weights
from anyshard.spec.widths import Widths
from tests.tiny import tiny_model

PIECES = ["*", "*", "*", "?", "[", "]", "[!", "-", ".", "\\", "0", "mlp", "_proj", "lm_head"]
PATTERNS = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)
BITS = st.integers(1, 8) | st.sampled_from([0, 9, 4.0, True, "4", None])


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@settings(max_examples=50)
@given(st.dictionaries(PATTERNS, BITS, max_size=3))
def test_the_first_pattern_that_fits_counts_and_bad_ones_raise(model, layer_bits):
    matrices = matrices_to_quantize(model)
    are_widths = all(type(bits) is int and 1 <= bits <= 8 for bits in layer_bits.values())
    if not are_widths or not all(any(fnmatchcase(name, each) for name in matrices) for each in layer_bits):
        with pytest.raises(ValueError, match="no layer to quantize is named" if are_widths else "bits"):
            requested_formats(Widths(4, layer_bits=layer_bits), model, matrices)
        return
    for name, found in requested_formats(Widths(4, layer_bits=layer_bits), model, matrices).items():
        fitting = [bits for pattern, bits in layer_bits.items() if fnmatchcase(name, pattern)]
        assert found.bits == (*fitting, 6 if name == "lm_head" else 4)[0]


def test_a_config_may_hold_anything_as_its_plan():
    model = tiny_model()
    model.config.base_model_tp_plan = {"layers.*.mlp.up_proj": ["colwise"]}
    assert "model.layers.0.mlp.up_proj" in make_plan(model, [1, 1]).gathered
    model.config.base_model_tp_plan = "auto"
    with pytest.raises(ValueError, match="base_model_tp_plan must map"):
        make_plan(model, [1, 1])


WEIGHT = quantize_weights(torch.arange(640.0).view(1, 16, 40), QuantFormat.unsized(4, 32), None).expert(0)


@settings(max_examples=30)
@given(st.booleans(), st.floats(0, 1, exclude_max=True), st.integers(0, 3), st.binary(max_size=3))
def test_a_damaged_workspace_gives_what_was_saved_or_nothing(damages_job, place, removed, added):
    with tempfile.TemporaryDirectory() as folder:
        Workspace(Path(folder, "work"), {"text": 1}).save_weight("layer", None, WEIGHT)
        (path,) = [each for each in Path(folder, "work").iterdir() if (each.stem == "job") == damages_job]
        data = path.read_bytes()
        start = int(place * len(data))
        path.write_bytes(data[:start] + added + data[start + removed :])
        try:
            found = Workspace(path.parent, {"text": 1}).load_weight("layer", None)
        except CheckpointError:
            assert damages_job
            return
    assert found is None or (found.format == WEIGHT.format and all(map(torch.equal, found.tensors, WEIGHT.tensors)))


def test_work_of_an_unknown_job_is_not_resumed(tmp_path):
    Workspace(tmp_path / "work", {"text": 1}).save_weight("layer", None, WEIGHT)
    (tmp_path / "work" / "job.safetensors").unlink()
    assert Workspace(tmp_path / "work", {"text": 2}).load_weight("layer", None) is None
