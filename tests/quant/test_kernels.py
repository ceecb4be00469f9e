"""Every kernel set that this CPU runs, against integer arithmetic in plain PyTorch."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.nn import functional

import anyshard as ash
from anyshard._kernels import kernel_name, kernel_sets
from anyshard.quant import codec, op
from tests.quant.layers import quantized


@pytest.fixture(params=list(kernel_sets()))
def kernel(request, monkeypatch):
    for module in (op, codec):
        monkeypatch.setattr(module, "kernel_set", lambda: kernel_sets()[request.param])


def by_channel(layer, key):
    return layer.state_dict()[key].movedim(-1, 1).flatten(0, 1)[: layer.out_features]


def stored_codes(layer):
    """Reads the state dict as docs/quantization.md describes it, one column at a time."""
    words, bits = by_channel(layer, "codes").long(), layer.bits
    codes = torch.zeros(*words.shape[:2], 32, dtype=torch.int64)
    for column in range(32):
        quad, below = column // 4, 0
        for width in (width for width in (8, 4, 2, 1) if bits & width):
            field = words[..., below + quad % width] >> (8 * (column % 4) + quad // width * width)
            codes[..., column] |= (field & (2**width - 1)) << below
            below += width
    return codes


def rotate(blocks):
    """The Hadamard transform, with its sums in the kernels' order so that activations round alike."""
    for stride in (1, 2, 4, 8, 16):
        low, high = blocks.unflatten(-1, (16 // stride, 2, stride)).unbind(-2)
        blocks = torch.stack([low + high, low - high], -2).flatten(-3)
    return blocks


def reference(layer, x):
    codes, grid = stored_codes(layer), by_channel(layer, "scales").double().flatten(2)
    blocks = codes.shape[1]
    grid = grid[:, torch.arange(blocks) // ((layer.group_size or 32 * max(blocks, 1)) // 32)]
    zero = (
        grid[..., 1]
        if layer.zero_point
        else torch.full_like(grid[..., 0], 0.5 if layer.bits == 1 else 2 ** (layer.bits - 1))
    )
    rows = functional.pad(x, (0, 32 * blocks - x.shape[1])).view(len(x), blocks, 32)
    if layer.column_scales is not None:
        rows = rotate(rows * layer.state_dict()["column_scales"].float())
    step = rows.abs().amax(-1, keepdim=True) / 127
    rounded = (rows / step).nan_to_num(0).round().long()
    dots = (rounded[:, None] * codes).sum(-1) - rounded.sum(-1)[:, None] * zero
    terms = dots * grid[..., 0] * step[:, None, :, 0]
    # What float32 may lose: a few units in the last place of the terms before the zero point cancels them.
    reach = (
        (rounded.abs()[:, None] * (codes + zero.abs()[..., None])).sum(-1) * grid[..., 0].abs() * step[:, None, :, 0]
    ).sum(-1)
    bias = 0 if layer.bias is None else layer.bias.detach().double()
    return terms.sum(-1) + bias, 3e-7 * (reach + abs(bias))


def check(layer, x):
    expected, slack = reference(layer, x)
    with torch.no_grad():
        found = layer(x)
    assert found.shape == expected.shape and ((found - expected).abs() <= slack).all()


@pytest.mark.parametrize("bits", range(1, 9))
@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    m=st.sampled_from([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 17, 100, 203]),
    n=st.sampled_from([0, 1, 15, 16, 17, 33, 64, 70, 130]),
    k=st.sampled_from([0, 1, 31, 32, 33, 288, 576, 1100]),
    group=st.sampled_from([32, 64, 96, 128, 256, None]),
    zero_point=st.booleans(),
    bias=st.booleans(),
    rotated=st.booleans(),
)
@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_matches_the_integer_reference(kernel, bits, m, n, k, group, zero_point, bias, rotated):
    torch.manual_seed(m + n + k)
    linear = torch.nn.Linear(k, n, bias)
    if bias:
        torch.nn.init.normal_(linear.bias)
    check(quantized(linear, bits, group, zero_point, rotated), torch.randn(m, k))


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_the_largest_codes_do_not_saturate(kernel, bits, rows):
    layer = ash.QuantizedLinear(128, 48, bits=bits)
    state = layer.state_dict()
    layer.load_state_dict(state | {"codes": state["codes"] - 1, "scales": state["scales"] + 1})
    for sign in (1, -1):
        check(layer, torch.full((rows, 128), 127.0 * sign))


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("zero_point", [False, True])
@pytest.mark.parametrize("rotated", [False, True])
def test_every_kernel_picks_the_same_codes(bits, zero_point, rotated, monkeypatch):
    torch.manual_seed(0)
    linear, states = torch.nn.Linear(300, 37), []
    for kernel_set in kernel_sets().values():
        monkeypatch.setattr(codec, "kernel_set", lambda kernel_set=kernel_set: kernel_set)
        torch.manual_seed(1)
        states.append(quantized(linear, bits, 64, zero_point, rotated).state_dict())
    for state in states:
        torch.testing.assert_close(state, states[0], rtol=0, atol=0)


@torch.no_grad()
def test_a_row_is_unaffected_by_its_neighbours(kernel):
    torch.manual_seed(0)
    layer, x = ash.QuantizedLinear.from_linear(torch.nn.Linear(200, 40, bias=False)), torch.randn(30, 200)
    x[3, 77], x[4, 199], x[5] = float("nan"), float("inf"), 0
    y = layer(x)
    assert y[3:5].isnan().all() and not y[5].any()
    for row in (0, 2, 6, 29):
        assert y[row].equal(layer(x[row]))


@torch.no_grad()
def test_bfloat16_is_converted_as_torch_does(kernel):
    layer, x = ash.QuantizedLinear.from_linear(torch.nn.Linear(70, 45)), torch.randn(9, 70).bfloat16()
    x[2, 0] = float("nan")
    torch.testing.assert_close(layer(x), layer(x.float()).bfloat16(), rtol=0, atol=0, equal_nan=True)


def test_a_setting_forces_a_kernel(monkeypatch):
    monkeypatch.setenv("ANYSHARD_KERNEL", "portable")
    assert kernel_name() == "portable"
    monkeypatch.setenv("ANYSHARD_KERNEL", "nonesuch")
    with pytest.raises(ValueError, match="runs only .*portable"):
        kernel_name()
