"""Codes that some other method chose."""

import pytest
import torch

from anyshard.quant import linear_from_packed, pack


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
    torch.testing.assert_close(layer(torch.eye(k)), expected.T, rtol=1e-4, atol=1e-4)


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
