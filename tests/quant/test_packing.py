"""Codes that some other method chose."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import anyshard as ash
from anyshard.quant import linear_from_packed, pack, packed_weight
from anyshard.quant.op import input_gradient, multiply_in_torch


@pytest.mark.parametrize("bits", range(1, 9))
@pytest.mark.parametrize("has_zero_points", [False, True])
@pytest.mark.parametrize(
    ("n", "k", "group_size"), [(19, 70, 32), (1, 1, 32), (33, 200, 64), (16, 96, None), (0, 32, 32)]
)
def test_the_weight_is_exactly_the_one_given(bits, has_zero_points, n, k, group_size):
    torch.manual_seed(0)
    group = torch.arange(k) // (group_size or k)
    codes, scales = torch.randint(2**bits, (k, n)).T, torch.randn(n, int(group[-1]) + 1).half()
    zero_points = torch.randint(2**bits, scales.shape) if has_zero_points else None
    layer = linear_from_packed(pack(codes, scales, zero_points, bits=bits, group_size=group_size))
    zero = zero_points[:, group] if has_zero_points else 2 ** (bits - 1) if bits > 1 else 0.5
    expected = scales[:, group].float() * (codes - zero)
    assert layer.dequantize().equal(expected)
    with mock.patch("anyshard.quant.op._SLAB_WEIGHTS", 1 << 12):
        assert input_gradient(torch.eye(n), packed_weight(layer)).equal(expected)
    torch.testing.assert_close(layer(torch.eye(k)), expected.T, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("bits", "group_size", "has_zero_points"), [(2, 16, True), (3, 16, False), (6, 16, False), (10, 32, False)]
)
@pytest.mark.parametrize(("n", "k"), [(19, 70), (1, 1), (33, 1104)])
def test_the_forms_of_other_tools_files(bits, group_size, has_zero_points, n, k):
    test_the_weight_is_exactly_the_one_given(bits, has_zero_points, n, k, group_size)
    with pytest.raises(ValueError, match="bits must be|multiple of 32"):
        ash.QuantizedLinear(k, n, bits=bits, group_size=group_size, zero_point=has_zero_points)


def test_a_permuted_layer_is_a_plain_one_on_reordered_inputs():
    torch.manual_seed(0)
    packed, order = pack(torch.randint(16, (19, 70)), torch.randn(19, 3), bits=4, group_size=32), torch.randperm(70)
    weight = packed._replace(format=replace(packed.format, permuted=True), column_order=order.int())
    plain, layer, x = linear_from_packed(packed), linear_from_packed(weight), torch.randn(9, 70, requires_grad=True)
    found, expected = layer(x), plain(x[:, order])
    assert found.equal(expected) and layer.dequantize()[:, order].equal(plain.dequantize())
    assert torch.autograd.grad(found.sum(), x)[0].equal(torch.autograd.grad(expected.sum(), x)[0])
    torch.testing.assert_close(multiply_in_torch(x, weight, None), expected, rtol=1e-4, atol=1e-4)
    state = layer.state_dict()
    with pytest.raises(ValueError, match="each input once"):
        plain.load_state_dict({**state, "column_order": state["column_order"] // 2})
    del state["column_order"]
    with pytest.raises(ValueError, match="column_order, which is missing"):
        plain.load_state_dict(state)


def test_a_weight_with_no_columns():
    assert linear_from_packed(pack(torch.ones(3, 0).int(), torch.ones(3, 0), bits=3, group_size=32)).in_features == 0


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"codes": torch.full((2, 40), 16)}, "go from 0 to 15"),
        ({"codes": torch.full((2, 40), -1)}, "go from 0 to 15"),
        ({"codes": torch.ones(2, 40)}, "integers"),
        ({"scales": torch.ones(2, 1)}, r"scales must have the shape \(2, 2\)"),
        ({"scales": torch.full((2, 2), 1e6)}, "too large"),
        ({"zero_points": torch.full((2, 2), torch.nan)}, "zero points hold NaN"),
        ({"group_size": 16}, "multiple of 32"),
    ],
)
def test_bad_arguments(changes, message):
    good = {"codes": torch.ones(2, 40, dtype=torch.uint8), "scales": torch.ones(2, 2), "bits": 4, "group_size": 32}
    with pytest.raises((TypeError, ValueError), match=message):
        pack(**good | changes)
