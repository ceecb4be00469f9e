import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import anyshard as ash
from anyshard.quant import op, packed_weight
from tests.paths import DATA
from tests.quant.layers import relative_error


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize(("k", "group"), [(576, 128), (288, 256), (100, None), (64, 32)])
def test_each_bit_halves_the_error(bits, zero_point, k, group):
    linear, x = nn.Linear(k, 50), torch.randn(9, k)
    layer = ash.QuantizedLinear.from_linear(linear, bits, group, zero_point)
    assert relative_error(layer.dequantize(), linear.weight) < 1.3 / 2**bits
    assert relative_error(layer(x), x @ layer.dequantize().T + linear.bias) < 0.01


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@torch.no_grad()
def test_any_leading_dims_strides_and_dtype(dtype):
    layer = ash.QuantizedLinear.from_linear(nn.Linear(70, 19).to(dtype))
    x = torch.randn(140, 3, 2, 5).to(dtype)[::2].permute(3, 2, 1, 0)
    expected = layer(x.float().reshape(-1, 70)).to(dtype).view(5, 2, 3, 19)
    assert layer(x).equal(expected) and layer(x[0, 0, 0]).equal(expected[0, 0, 0])
    assert layer(x[:0]).shape == (0, 2, 3, 19)


@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize("bits", [1, 4, 8])
def test_zero_and_constant_groups_are_kept(bits, zero_point):
    linear = nn.Linear(96, 4, bias=False)
    linear.weight.data[:, :32], linear.weight.data[:, 32:64] = 0, 0.25
    weight = ash.QuantizedLinear.from_linear(linear, bits, 32, zero_point).dequantize()
    assert not weight[:, :32].any() and (weight[:, 32:64] - 0.25).abs().max() < 1e-3


def test_storage_is_codes_and_scales_alone():
    layer = ash.QuantizedLinear.from_linear(nn.Linear(512, 256, bias=False), bits=4, group_size=32)
    for tensors in (layer.state_dict().values(), layer.buffers()):
        assert 8 * sum(tensor.nbytes for tensor in tensors) == 4.5 * 512 * 256


def test_copies_and_casts_keep_the_weight():
    layer = ash.QuantizedLinear.from_linear(nn.Linear(70, 19), 5, 64, True)
    loaded = ash.QuantizedLinear(70, 19, bits=5, group_size=64, zero_point=True)
    loaded.load_state_dict(layer.state_dict())
    for other in (loaded, copy.deepcopy(layer), copy.deepcopy(layer).to(torch.bfloat16), copy.deepcopy(layer).half()):
        assert other.dequantize().equal(layer.dequantize())


def test_a_version_1_state_dict_loads():
    stored = load_file(DATA / "quantized-v1.safetensors")
    weight = stored.pop("weight")
    layer = ash.QuantizedLinear(70, 19, bits=7, group_size=64, zero_point=True)
    layer.load_state_dict(stored)
    assert layer.dequantize().equal(weight)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 0}, "1 to 8"),
        ({"bits": 9}, "1 to 8"),
        ({"bits": 4.0}, "1 to 8"),
        ({"group_size": 48}, "multiple of 32"),
        ({"group_size": 0}, "multiple of 32"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        ash.QuantizedLinear.from_linear(nn.Linear(64, 4), **options)


@pytest.mark.parametrize(
    ("value", "message"), [(float("nan"), "NaN"), (float("-inf"), "infinity"), (1e9, "too large"), (3e38, "too large")]
)
def test_bad_weights_leave_the_model_unchanged(value, message):
    model = nn.Sequential(nn.Linear(64, 4), nn.Linear(4, 4))
    model[1].weight.data[2, 3] = value
    with pytest.raises(ValueError, match=f"^1: .*{message}"):
        ash.quantize(model)
    assert type(model[0]) is nn.Linear


def test_bad_inputs_and_damaged_data():
    layer = ash.QuantizedLinear.from_linear(nn.Linear(64, 20))
    with pytest.raises(ValueError, match="takes 64 input features"):
        layer(torch.ones(2, 63))
    with pytest.raises(TypeError, match="floating-point"):
        layer(torch.ones(2, 64, dtype=torch.int64))
    state = layer.state_dict()
    with pytest.raises(ValueError, match="expected contiguous torch.int32"):
        layer.load_state_dict(state | {"codes": state["codes"][:, :1]})
    with pytest.raises(ValueError, match="damaged"):
        layer.load_state_dict(state | {"scales": state["scales"] / 0})
    with pytest.raises(ValueError, match="saved from a layer of"):
        ash.QuantizedLinear(60, 20).load_state_dict(state)
    layer.codes = layer.codes[:1]
    with pytest.raises(ValueError, match="damaged"):
        layer(torch.ones(2, 64))


def test_gradients_reach_the_input_and_the_bias():
    layer, x, grad = (
        ash.QuantizedLinear.from_linear(nn.Linear(70, 19)),
        torch.randn(2, 3, 70, requires_grad=True),
        torch.randn(2, 3, 19),
    )
    layer(x).backward(grad)
    torch.testing.assert_close((x.grad, layer.bias.grad), (grad @ layer.dequantize(), grad.sum((0, 1))))


def test_a_tied_embedding_stays_tied_with_no_float_copy():
    model = nn.Sequential(nn.Embedding(50, 64), nn.Linear(64, 50, bias=False))
    model[1].weight = model[0].weight
    assert ash.quantize(model, bits=8) is model and not list(model.parameters())
    ids = torch.tensor([[0, 49, 17]])
    for each in (model, copy.deepcopy(model)):
        assert each[0](ids).equal(each[1].dequantize()[ids]) and each[0].table is each[1]
    with pytest.raises(IndexError):
        model[0](ids + 1)


def test_no_layer_is_skipped_silently():
    model = nn.Sequential(nn.MultiheadAttention(32, 2), nn.Linear(32, 4))
    with pytest.warns(UserWarning, match="0.out_proj"):
        ash.quantize(model)
    with pytest.raises(ValueError, match="no .*[Ll]inear"):
        ash.quantize(nn.Sequential(nn.ReLU()))


def test_a_filter_per_layer_widths_and_conv1d():
    model = nn.Sequential(nn.Linear(40, 70), Conv1D(33, 70), nn.Linear(33, 8), nn.Linear(8, 8))
    weight = model[1].weight.detach().clone()
    with pytest.raises(ValueError, match="no layer to quantize is named 'typo'"):
        ash.quantize(model, layer_bits={"typo": 8})
    ash.quantize(model, 3, filter=lambda name, _: name != "3", layer_bits={"[12]": 8, "2": 2})
    assert [getattr(layer, "bits", None) for layer in model] == [3, 8, 8, None]
    assert relative_error(model[1].dequantize(), weight.T) < 0.01


@pytest.mark.parametrize("k", [0, 70, 128])
@torch.no_grad()
def test_the_path_for_other_devices_gives_the_kernels_result(k):
    layer, x = ash.QuantizedLinear.from_linear(nn.Linear(k, 19), 3, 64, True), torch.randn(2, 5, k)
    x[0, 0] = 0
    torch.testing.assert_close(op.multiply_in_torch(x, packed_weight(layer), layer.bias), layer(x))
