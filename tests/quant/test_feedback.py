"""Error feedback, against rounding each weight on its own."""

import pytest
import torch

from anyshard._kernels import kernel_sets
from anyshard.quant import ErrorFeedback, InputMoments, feedback, op, quantize_weights
from anyshard.spec.widths import format_for
from tests.quant.layers import relative_error


def correlated_inputs(rows, k):
    """Most of their variance lies in a few directions, as that of a real model's does."""
    return (torch.randn(rows, k) / torch.arange(1, k + 1)) @ torch.randn(k, k)


def rounded_alone(weight, x, bits, group_size=32):
    """A group size of "auto" stands for wide groups."""
    settings = format_for("trellis" if group_size == "auto" else None, bits, group_size)
    return quantize_weights(weight[None], settings, x.square().mean(0)[None]).expert(0)


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize(
    ("n", "k", "group_size"),
    [(1, 64, 32), (19, 70, 64), (40, 600, 32), (16, 200, None), (19, 50, "auto"), (40, 550, "auto")],
)
def test_outputs_on_other_inputs_lose_much_less(n, k, group_size, bits):
    torch.manual_seed(0)
    weight, (seen, unseen) = torch.randn(n, k), correlated_inputs(8000, k).chunk(2)
    plain = rounded_alone(weight, seen, bits, group_size)
    fitted = ErrorFeedback(InputMoments(seen), plain.column_scales, plain.format).encode(weight)
    errors = [relative_error(unseen @ op.dequantize(each).T, unseen @ weight.T) for each in (fitted, plain)]
    assert errors[0] < 0.6 * errors[1]


@pytest.mark.parametrize("channels", [1, 1000], ids=["each channel by the rows", "moments first"])
def test_it_makes_up_for_inputs_that_are_off(channels):
    torch.manual_seed(0)
    weight, x = torch.randn(20, 64), torch.randn(4000, 64)
    found = x @ (torch.eye(64) + 0.02 * torch.randn(64, 64))
    plain = rounded_alone(weight, found, 8)
    aimed = ErrorFeedback(InputMoments(found, x, channels), plain.column_scales, plain.format).encode(weight)
    errors = [relative_error(found @ op.dequantize(each).T, x @ weight.T) for each in (aimed, plain)]
    assert errors[0] < 0.8 * errors[1]


@pytest.mark.parametrize("x", [torch.zeros(40, 64), torch.ones(40, 64), 1e6 * torch.eye(64)[:3]])
@pytest.mark.parametrize("group_size", [32, "auto"])
def test_inputs_that_say_little_do_no_harm(x, group_size):
    torch.manual_seed(0)
    weight = torch.randn(20, 64)
    plain = rounded_alone(weight, x, 5, group_size)
    fitted = ErrorFeedback(InputMoments(x), plain.column_scales, plain.format).encode(weight)
    assert relative_error(op.dequantize(fitted), weight) < 2 * relative_error(op.dequantize(plain), weight)


@pytest.mark.parametrize("group_size", [32, "auto"])
def test_every_kernel_picks_the_same_codes(group_size, monkeypatch):
    torch.manual_seed(0)
    weight, x, results = torch.randn(37, 100), correlated_inputs(300, 100), []
    plain = rounded_alone(weight, x, 3, group_size)
    for kernel_set in kernel_sets().values():
        monkeypatch.setattr(feedback, "kernel_set", lambda kernel_set=kernel_set: kernel_set)
        results.append(ErrorFeedback(InputMoments(x), plain.column_scales, plain.format).encode(weight).codes)
    assert all(codes.equal(results[0]) for codes in results)
