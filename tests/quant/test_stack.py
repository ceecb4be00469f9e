"""The grouped product of a stack of experts, against each expert as a layer of its own."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from anyshard._kernels import kernel_sets
from anyshard.quant import QuantFormat, QuantizedStack, linear_from_packed, op, quantize_weights, stack


def experts_and_stack(n, k, bits=4, group_size=32, rotated=True):
    input_squares = torch.randn(5, k).exp() if rotated else None
    weights = quantize_weights(torch.randn(5, n, k) / 8, QuantFormat.unsized(bits, group_size), input_squares)
    return [linear_from_packed(weights.expert(index)) for index in range(5)], QuantizedStack(weights)


@pytest.mark.parametrize("kernel", kernel_sets())
@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    pairs=st.sampled_from([0, 1, 2, 8, 31, 700]),
    n=st.sampled_from([1, 16, 33, 130]),
    k=st.sampled_from([1, 32, 100, 300]),
    bits=st.integers(1, 8),
    group_size=st.sampled_from([32, 64, None]),
    is_sorted=st.booleans(),
    rotated=st.booleans(),
)
def test_each_row_is_that_of_its_expert(kernel, monkeypatch, pairs, n, k, bits, group_size, is_sorted, rotated):
    for module in (op, stack):
        monkeypatch.setattr(module, "kernel_set", lambda: kernel_sets()[kernel])
    torch.manual_seed(0)
    layers, stacked = experts_and_stack(n, k, bits, group_size, rotated)
    x, rows, experts = (
        torch.randn(pairs // 3 + 1, k),
        torch.randint(pairs // 3 + 1, (pairs,)),
        torch.randint(4, (pairs,)),
    )
    experts = experts.sort().values if is_sorted else experts
    assert_close(stacked(x, rows, experts), torch.stack([layer(x) for layer in layers])[experts, rows])


@pytest.mark.parametrize("rotated", [False, True])
def test_gradients_and_tracing(rotated):
    torch.manual_seed(0)
    _, stacked = experts_and_stack(19, 70, rotated=rotated)
    x, rows, experts = torch.randn(3, 70, requires_grad=True), torch.tensor([2, 0, 2]), torch.tensor([0, 4, 4])
    grad, in_floats = torch.randn(3, 19), (stacked.dequantize()[experts] @ x[rows, :, None]).squeeze(-1)
    for module in (stacked, torch.compile(stacked, backend="aot_eager", fullgraph=True, dynamic=False)):
        with torch.no_grad():
            assert module(x, rows, experts).equal(stacked(x, rows, experts))
    assert_close(torch.autograd.grad(stacked(x, rows, experts), x, grad), torch.autograd.grad(in_floats, x, grad))


@pytest.mark.parametrize(("row", "expert"), [(3, 0), (-1, 0), (0, 5), (0, -1), (0, 2**62)])
def test_an_index_out_of_range_raises(row, expert):
    with pytest.raises(ValueError, match="the list of"):
        experts_and_stack(19, 70)[1](torch.ones(3, 70), torch.tensor([row]), torch.tensor([expert]))
