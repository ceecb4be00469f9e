"""Column scales and rotation, from example inputs."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_model, save_model
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import anyshard as ash
from anyshard.quant import op, packed_weight
from tests.paths import DATA
from tests.quant.layers import quantized, relative_error


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_a_huge_input_channel_does_little_harm():
    linear, x = nn.Linear(256, 64), torch.randn(128, 256)
    x[:, 7] += 300
    linear.weight.data[:, 7] *= 1e-3  # as a model that has such a channel learns
    plain = ash.quantize(nn.Sequential(copy.deepcopy(linear)), 8)
    fitted = ash.quantize(nn.Sequential(copy.deepcopy(linear)), 8, example_inputs=x[:64])
    assert relative_error(plain(x[64:]), linear(x[64:])) > 0.1
    assert relative_error(fitted(x[64:]), linear(x[64:])) < 0.02


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize("example_inputs", [None, torch.ones(3, 96)])
@pytest.mark.parametrize("bits", [2, 3, 4])
def test_ternary_weights_are_exact(bits, example_inputs, zero_point):
    model = nn.Sequential(nn.Linear(96, 40))
    weight = model[0].weight.data = torch.randint(-1, 2, (40, 96)).float()
    weight[:16] = 0  # as after pruning
    ash.quantize(model, bits, zero_point=zero_point, example_inputs=example_inputs)
    # Wider codes may hold 1 as 3 times a third, and float16 has no third.
    assert_close(model[0].dequantize(), weight, rtol=0, atol=0 if bits == 2 and not zero_point else 2e-3)


@pytest.mark.parametrize("bits", [1, 2, 3])
def test_zero_points_lose_less_than_none(bits):
    linear = nn.Linear(512, 64)
    linear.weight.data = torch.distributions.StudentT(4).sample((64, 512))
    without, with_zeros = (ash.QuantizedLinear.from_linear(linear, bits, 32, zero) for zero in (False, True))
    assert relative_error(with_zeros.dequantize(), linear.weight) < relative_error(without.dequantize(), linear.weight)


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize(("k", "group"), [(1, 32), (70, 64), (128, 32), (300, None)])
def test_every_path_agrees_on_the_weight(k, group, zero_point):
    linear, x, grad = nn.Linear(k, 19), torch.randn(5, k, requires_grad=True), torch.randn(5, 19)
    layer = quantized(linear, 8, group, zero_point)
    weight = layer.dequantize()
    assert relative_error(weight, linear.weight) < 0.02
    assert relative_error(layer(x), x @ weight.T + linear.bias) < 0.03
    assert_close(torch.autograd.grad(layer(x), x, grad)[0], grad @ weight)
    assert_close(op.multiply_in_torch(x, packed_weight(layer), layer.bias), layer(x))
    for other in (copy.deepcopy(layer).half(), copy.deepcopy(layer).bfloat16()):
        assert other.dequantize().equal(weight)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_weights_of_any_size_and_silent_columns(size):
    model, x = nn.Sequential(nn.Linear(64, 20, bias=False)), torch.randn(30, 64)
    model[0].weight.data *= size
    model[0].weight.data[:, 3] = 0
    weight, x[:, 10:50] = model[0].weight.detach(), 0
    assert relative_error(ash.quantize(model, 8, example_inputs=x)[0].dequantize(), weight) < 0.02


def test_a_layer_takes_the_rotation_of_the_state_that_it_loads(tmp_path):
    rotated, plain = quantized(nn.Linear(70, 19)), quantized(nn.Linear(70, 19), rotated=False)
    for saved in (rotated, plain):
        ash.save(saved, tmp_path / "layer")
        for load in (
            lambda layer, saved=saved: layer.load_state_dict(saved.state_dict()),
            lambda layer: ash.load(tmp_path / "layer", into=layer),
        ):
            for layer in (ash.QuantizedLinear(70, 19), quantized(nn.Linear(70, 19))):
                load(layer)
                assert layer.dequantize().equal(saved.dequantize())


def test_a_loader_that_would_drop_the_column_scales_raises(tmp_path):
    dcp.save(quantized(nn.Linear(70, 19)).state_dict(), checkpoint_id=tmp_path, no_dist=True)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        dcp.load(ash.QuantizedLinear(70, 19).state_dict(), checkpoint_id=tmp_path, no_dist=True)


@pytest.mark.parametrize("saves_rotated", [False, True])
def test_tied_layers_change_together_and_still_pass_gradients(saves_rotated, tmp_path):
    dense, x = nn.Sequential(nn.Linear(70, 70), nn.Linear(70, 70)), torch.randn(9, 70, requires_grad=True)
    dense[1].weight = dense[0].weight
    saved = ash.quantize(copy.deepcopy(dense), example_inputs=x if saves_rotated else None)
    loaded = copy.deepcopy(ash.quantize(dense, example_inputs=None if saves_rotated else x))
    save_model(saved, tmp_path / "once")  # which stores a tied tensor once
    with torch.inference_mode():
        load_model(loaded, tmp_path / "once", strict=False)
    assert_close(*((model(x), *torch.autograd.grad(model(x).sum(), x)) for model in (loaded, saved)), rtol=0, atol=0)


def test_damaged_column_scales_are_refused():
    layer = quantized(nn.Linear(70, 19))
    state, weight = copy.deepcopy(layer.state_dict()), layer.dequantize()
    for bad in (state["column_scales"][:1], state["column_scales"].float(), state["column_scales"] / 0):
        with pytest.raises(ValueError, match="column scales are damaged"):
            layer.load_state_dict(state | {"column_scales": bad})
    del state["column_scales"]
    with pytest.raises(ValueError, match="column_scales, which is missing"):
        layer.load_state_dict(state, strict=False)
    assert layer.dequantize().equal(weight)


def test_a_version_2_state_dict_loads():
    stored = ash.load(DATA / "quantized-v2.safetensors")
    layer = ash.QuantizedLinear(70, 19, bits=3, group_size=64)
    layer.load_state_dict(stored["state"])
    assert layer.dequantize().equal(stored["weight"])


class TwoInputs(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.unused = nn.Linear(40, 8), nn.BatchNorm1d(8), nn.Linear(8, 8)

    def forward(self, x, gain=1):
        return self.norm(self.first(x * gain))


@pytest.mark.filterwarnings("ignore:example_inputs never reach")
def test_every_form_of_examples_gives_the_same_layer():
    model, x, gain = TwoInputs(), torch.randint(9, (6, 40)).float(), torch.arange(40.0).expand(6, 40)
    forms = [
        x * gain,
        (x, gain),
        {"x": x, "gain": gain},
        list((x * gain).split(2)),
        DataLoader(TensorDataset(x, gain), 4),
    ]
    weights = [ash.quantize(copy.deepcopy(model), example_inputs=each).first.dequantize() for each in forms]
    assert all(weight.equal(weights[0]) for weight in weights)
    assert not weights[0].equal(ash.quantize(model).first.dequantize())


def test_examples_leave_no_trace_and_unreached_layers_are_named():
    model = TwoInputs()
    with pytest.warns(match="never reach 1 layer.*unused"):
        ash.quantize(model, example_inputs=torch.randn(6, 40))
    assert all(each.training for each in model.modules()) and not model.norm.running_mean.any()
    assert "first.column_scales" in model.state_dict() and "unused.column_scales" not in model.state_dict()


@pytest.mark.parametrize(
    ("example_inputs", "message"),
    [
        ([], "is empty"),
        ("text", "must be a tensor"),
        (torch.full((2, 40), torch.nan), "input of first holds NaN"),
        (torch.ones(2, 39), "39"),
    ],
)
def test_bad_examples_leave_the_model_unchanged(example_inputs, message):
    model = TwoInputs()
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        ash.quantize(model, example_inputs=example_inputs)
    assert type(model.first) is nn.Linear and "forward" not in vars(model.first) and model.training
