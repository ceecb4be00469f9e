"""Trellis and uniform codes in wide groups, against the manual's description in plain PyTorch."""

import copy

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close

import anyshard as ash
from anyshard._kernels import kernel_sets
from anyshard.quant import codec, op, packed_weight
from anyshard.spec.schemes import SCHEMES
from tests.paths import DATA
from tests.quant.layers import quantized, relative_error
from tests.quant.test_kernels import by_channel, kernel, stored_codes  # noqa: F401

FORMS = [*(("trellis", bits) for bits in range(2, 6)), *(("uniform", bits) for bits in range(2, 9))]
pytestmark = pytest.mark.filterwarnings("ignore:Initializing zero-element")


def wide(k, n, method="trellis", bits=4, bias=True):
    return ash.QuantizedLinear.from_linear(nn.Linear(k, n, bias), bits, method=method).requires_grad_(False)


def hadamard_matrix(size):
    return torch.tensor([[(-1.0) ** (i & j).bit_count() for j in range(size)] for i in range(size)]).double()


def centred_levels(layer):
    """One tensor for each group, of its levels minus the zero."""
    groups = stored_codes(layer).flatten(1).split(128, 1) if layer.in_features else []
    if layer.method == "uniform":
        return [codes - 2 ** (layer.bits - 1) for codes in groups]
    table, found = torch.tensor(SCHEMES["trellis"].tables[layer.bits]), []
    for codes in groups:
        levels, last, before = torch.empty_like(codes), 0 * codes[:, 0], 0 * codes[:, 0]
        for column in sorted(range(codes.shape[1]), key=lambda column: column % 4):
            level = table[codes[:, column] ^ before % 16]
            levels[:, column] = torch.where(last % 2 == 1, 63 - level, level) - 32
            last, before = codes[:, column], last
        found.append(levels)
    return found


def stored_groups(layer):
    scales = by_channel(layer, "scales").double().flatten(1)
    return [levels * scales[:, index, None] for index, levels in enumerate(centred_levels(layer))]


def check(layer, x):
    """The activations' codes are torch's, which a test of their own checks."""
    weight = packed_weight(layer)
    rounded = codec.round_inputs(codec.to_stored_inputs(x, weight.format, weight.column_scales), weight.format)
    stored = torch.cat([torch.zeros(layer.out_features, 0).double(), *stored_groups(layer)], 1)
    expected = rounded.flatten(1).double() @ stored.T + (0 if layer.bias is None else layer.bias)
    found = layer(x)
    assert found.shape == expected.shape
    # Dividing and multiplying by the inverse may round a rare activation to neighbouring codes.
    slack = 1e-5 * (rounded.flatten(1).abs().double() @ stored.abs().T + expected.abs())
    is_close = ((found - expected).abs() <= slack).all(1)
    assert is_close.sum() >= len(x) - 1 - len(x) // 20 and (is_close.all() or relative_error(found, expected) < 2e-3)


@pytest.mark.parametrize(("method", "bits"), FORMS)
@settings(max_examples=10, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    m=st.sampled_from([0, 1, 2, 3, 4, 5, 6, 7, 9, 12, 13, 14, 150, 530]),
    n=st.sampled_from([0, 1, 16, 17, 70, 130]),
    k=st.sampled_from([0, 1, 33, 64, 65, 128, 200, 576, 1100]),
    bias=st.booleans(),
)
def test_matches_the_reference(kernel, method, bits, m, n, k, bias):  # noqa: F811
    torch.manual_seed(m + n + k)
    check(wide(k, n, method, bits, bias), torch.randn(m, k))


@pytest.mark.parametrize(("method", "bits"), FORMS)
@pytest.mark.parametrize("k", [50, 200, 300])
def test_every_reader_gives_the_described_weight(method, bits, k):
    torch.manual_seed(0)
    layer, x = wide(k, 21, method, bits, bias=False), torch.randn(7, k, requires_grad=True)
    rotated = torch.cat([each @ hadamard_matrix(each.shape[1]) for each in stored_groups(layer)], 1)
    expected = (rotated * layer.state_dict()["column_scales"].flatten())[:, :k].float()
    assert_close(layer.dequantize(), expected)
    assert relative_error(layer(x), x @ expected.T) < 0.012
    assert relative_error(op.multiply_in_torch(x, packed_weight(layer), None), layer(x)) < 2e-3
    grad = torch.randn(7, 21)
    assert_close(torch.autograd.grad(layer(x), x, grad)[0], grad @ expected)


@pytest.mark.parametrize(("method", "bits"), FORMS)
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_the_largest_sums_do_not_overflow(kernel, method, bits, rows):  # noqa: F811
    """A single input rotates into 128 equal ones, and these codes all have the lowest level, or the highest."""
    layer, x = ash.QuantizedLinear(128, 16, False, bits=bits, method=method), torch.zeros(rows, 128)
    x[:, 0] = 1
    for code in (0, -1):
        state = layer.state_dict()
        for name, value in {"codes": code, "scales": 1, "column_scales": 1}.items():
            state[name].fill_(value)
        for sign in (1, -1):
            assert_close(layer(sign * x), op.multiply_in_torch(sign * x, packed_weight(layer), None), rtol=1e-5, atol=0)


@pytest.mark.parametrize(("method", "bits"), FORMS)
def test_the_bits_depend_on_neither_the_rows_nor_the_kernel(method, bits, monkeypatch):
    torch.manual_seed(0)
    linear, x, states, results = nn.Linear(1100, 70), torch.randn(140, 1100), [], []
    for name, kernel_set in kernel_sets().items():
        for module in (op, codec):
            monkeypatch.setattr(module, "kernel_set", lambda kernel_set=kernel_set: kernel_set)
        layer = ash.QuantizedLinear.from_linear(linear, bits, method=method).requires_grad_(False)
        states.append(layer.state_dict())
        assert all(torch.cat([layer(part) for part in x.split(rows)]).equal(layer(x)) for rows in (1, 2, 3, 5, 11, 15))
        results += [layer(x)] * (name != "portable")
    assert all(each.equal(results[0]) for each in results)
    for state in states:
        assert_close(state, states[0], rtol=0, atol=0)


def test_rows_that_are_not_finite_or_are_tiny_affect_no_other(kernel):  # noqa: F811
    layer, x = wide(200, 40, bias=False), torch.randn(9, 200)
    x[3, 77], x[4, 199], x[5], x[6] = float("nan"), float("inf"), 0, 1e-42
    y = layer(x)
    assert y[3:5].isnan().all() and not y[5].any() and (y[6].abs() < 1e-35).all()
    assert y[[0, 8]].equal(layer(x[[0, 8]]))
    assert_close(layer(x[:3].bfloat16()), layer(x[:3].bfloat16().float()).bfloat16(), rtol=0, atol=0)


@pytest.mark.parametrize("bits", range(2, 6))
@pytest.mark.parametrize("offset", [0, 3], ids=["centred", "with a mean"])
def test_a_trellis_loses_less_than_uniform_codes_of_as_many_bytes(bits, offset):
    torch.manual_seed(0)
    linear = nn.Linear(1024, 64)
    nn.init.normal_(linear.weight, offset)
    trellis, uniform = (ash.QuantizedLinear.from_linear(linear, bits, method=each) for each in ("trellis", "uniform"))
    errors = [relative_error(each.dequantize(), linear.weight) ** 2 for each in (trellis, uniform)]
    assert errors[0] < 0.78 * errors[1] and errors[0] < 1.6 / 4**bits


def test_weights_of_any_size_are_kept_or_refused():
    linear = nn.Linear(200, 20)
    for size in (1e-20, 1e15):
        nn.init.normal_(linear.weight, std=size)
        linear.weight.data[3] = 0
        found = ash.QuantizedLinear.from_linear(linear, method="trellis").dequantize()
        assert relative_error(found, linear.weight) < 0.09 and not found[3].any()
    linear.weight.data[0, 0] = float("nan")
    with pytest.raises(ValueError, match="NaN"):
        ash.QuantizedLinear.from_linear(linear, method="trellis")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "lattice"}, "method must be"),
        ({"method": "trellis", "bits": 8}, "2 to 5 bits"),
        ({"method": "trellis", "group_size": 32}, "groups of 128"),
        ({"method": "trellis", "zero_point": True}, "no zero points"),
    ],
)
def test_settings_that_do_not_go_together(settings, message):
    with pytest.raises(ValueError, match=message):
        ash.quantize(nn.Sequential(nn.Linear(64, 8)), **settings)


def test_widths_with_no_trellis_get_uniform_codes():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(3)))
    ash.quantize(model, 3, method="trellis", layer_bits={"1": 8, "2": 1}, example_inputs=torch.randn(9, 128))
    assert [(each.method, each.group_size) for each in model] == [("trellis", 128), ("uniform", 128), (None, 32)]


def test_it_compiles_in_one_graph():
    layer, x = wide(200, 20), torch.randn(3, 200, requires_grad=True)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert_close(*((each(x), *torch.autograd.grad(each(x).sum(), x)) for each in (compiled, layer)), rtol=0, atol=0)


def each_kind():
    torch.manual_seed(0)
    linear = nn.Linear(200, 20)
    return [wide(200, 20), wide(200, 20, "uniform"), quantized(linear), quantized(linear, rotated=False)]


@pytest.mark.parametrize("way", ["state dict", "safetensors", "ash.load"])
def test_a_layer_adopts_the_stored_format(way, tmp_path):
    x, path = torch.randn(3, 200), tmp_path / "layer"
    for saved in map(nn.Sequential, each_kind()):
        for loaded in map(nn.Sequential, each_kind()):
            if way == "ash.load":
                ash.save(saved, path)
                ash.load(path, into=loaded)
            elif way == "safetensors":
                save_file(saved.state_dict(), path)
                loaded.load_state_dict(load_file(path))
            else:
                loaded.load_state_dict(copy.deepcopy(saved.state_dict()))
            assert loaded(x).equal(saved(x)) and loaded.state_dict().keys() == saved.state_dict().keys()


def test_metadata_gives_any_group_size_and_another_width_is_refused(tmp_path):
    layer, saved = wide(200, 20), quantized(nn.Linear(200, 20), group_size=96, zero_point=True)
    with pytest.raises(ValueError, match="bits=3.*bits=4"):
        layer.load_state_dict(wide(200, 20, "uniform", 3).state_dict())
    with pytest.raises(ValueError, match="scheme_trellis, which is missing"):
        layer.load_state_dict({key: each for key, each in layer.state_dict().items() if "scheme" not in key}, False)
    with pytest.raises(ValueError, match="give the model the group_size"):
        layer.load_state_dict(dict(saved.state_dict()))
    ash.save(nn.Sequential(saved), tmp_path / "model")
    ash.load(tmp_path / "model", into=nn.Sequential(layer))
    assert layer.dequantize().equal(saved.dequantize())


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_loader_that_fills_in_place_cannot_mistake_the_codes(tmp_path):
    trellis, *others = each_kind()
    dcp.save(trellis.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    for other in [*others, quantized(nn.Linear(200, 20), group_size=128)]:
        with pytest.raises(dcp.CheckpointException):
            dcp.load(other.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    same = ash.QuantizedLinear(200, 20, method="trellis")
    dcp.load(same.state_dict(), checkpoint_id=tmp_path, no_dist=True)
    assert same.dequantize().equal(trellis.dequantize())


def test_version_4_state_dicts_load():
    """It has one of each scheme, at each width."""
    stored = ash.load(DATA / "quantized-v4.safetensors")
    assert stored.keys() == {f"{name} {bits}" for name, each in SCHEMES.items() for bits in each.tables}
    for name, each in stored.items():
        layer = ash.QuantizedLinear(each["weight"].shape[1], 2, False, bits=int(name[-1]))
        layer.load_state_dict(each["state"])
        assert layer.dequantize().equal(each["weight"]), name
