"""The Triton kernels against float64 products of the CPU's dequantized weight. With no GPU, they are interpreted."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from anyshard.quant import gpu, op
from tests.gpu import interpreting
from tests.gpu.weights import FORMS, moved, random_weight

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ERROR = 1e-3  # a few roundings to float16
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")


@pytest.fixture(autouse=True)
def interpreted_with_no_gpu(monkeypatch):
    torch.manual_seed(0)
    if DEVICE == "cpu":
        interpreting.interpret(monkeypatch)


def assert_rows_near(found, expected, within=ERROR):
    """Each row on its own, so that a large one hides no error in a small one."""
    assert found.shape == expected.shape
    errors = (found.cpu().double() - expected).norm(dim=-1)
    assert (errors <= within * expected.norm(dim=-1)).all(), float((errors / expected.norm(dim=-1)).max())


def check_product(weight, x, bias=None, within=ERROR):
    expected = x.double() @ op.dequantize(weight).double().T + (0 if bias is None else bias.double())
    arguments = x.to(DEVICE), moved(weight, DEVICE), None if bias is None else bias.to(DEVICE)
    first, second = gpu.multiply(*arguments), gpu.multiply(*arguments)  # the second skips Triton's look-up
    assert first.dtype is x.dtype and first.equal(second)
    assert_rows_near(first, expected, within)


def check_grouped_product(weights, x, rows, experts):
    each = [op.dequantize(weights.expert(index)).double() for index in range(len(weights.codes))]
    products = x.double() @ torch.stack(each).mT
    found = gpu.multiply_grouped(x.to(DEVICE), moved(weights, DEVICE), rows.to(DEVICE), experts.to(DEVICE))
    assert_rows_near(found, products[experts, rows])


@pytest.mark.parametrize("form", FORMS, ids=str)
@pytest.mark.parametrize("rows", [3, pytest.param(300, marks=needs_gpu)])
def test_every_form(form, rows):
    check_product(random_weight(40, 300, form, rotated=True), torch.randn(rows, 300))


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_the_gradient_of_every_form(form):
    weight, grad = random_weight(40, 150, form, rotated=FORMS.index(form) % 2 == 0), torch.randn(5, 40)
    found = op.input_gradient(grad.to(DEVICE), moved(weight, DEVICE))
    assert_rows_near(found, grad.double() @ op.dequantize(weight).double(), 1e-5)


@pytest.mark.parametrize(
    "layout", [{}, {"lead": 45, "rotated": True}, {"permuted": True}, {"permuted": True, "rotated": True}], ids=str
)
def test_leads_and_column_orders(layout, monkeypatch):
    weight, grad = random_weight(33, 270, (4, 64, True), **layout), torch.randn(2, 3, 33)
    check_product(weight, torch.randn(2, 3, 270), torch.randn(33))
    monkeypatch.setattr(gpu.gradient, "_SLAB_WEIGHTS", 1)
    found = op.input_gradient(grad.to(DEVICE), moved(weight, DEVICE))
    assert_rows_near(found, grad.double() @ op.dequantize(weight).double(), 1e-5)


@pytest.mark.parametrize(("rows", "n", "k"), [(1, 5, 1), (1, 17, 4200), (17, 130, 64), (40, 16, 1100), (131, 33, 100)])
def test_sizes(rows, n, k):
    check_product(random_weight(n, k), torch.randn(rows, k), torch.randn(n))


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU has its own")
@pytest.mark.parametrize("form", [(4, 32, False), ("trellis", 4)], ids=str)
def test_hoppers_order_of_columns(form, monkeypatch):
    monkeypatch.setattr(gpu.tiling, "gpu_of", lambda _: gpu.tiling.Gpu(9, 8, 227 << 10))
    check_product(random_weight(40, 300, form), torch.randn(2, 300))


@needs_gpu
@pytest.mark.parametrize("form", [(4, 32, False), ("trellis", 4), ("uniform", 8)], ids=str)
@pytest.mark.parametrize("rows", [1, 16, 50, 100, 700])
def test_sizes_that_fill_a_gpu(form, rows):
    check_product(random_weight(4112, 9216, form, rotated=True), torch.randn(rows, 9216))


@pytest.mark.parametrize(
    ("dtype", "within"), [(torch.float16, ERROR), pytest.param(torch.bfloat16, 4e-3, marks=needs_gpu)]
)
def test_inputs_of_16_bits(dtype, within):
    weight, grad = random_weight(70, 300, rotated=True), torch.randn(3, 70).to(dtype)
    check_product(weight, torch.randn(3, 300).to(dtype), torch.randn(70).to(dtype), within)
    found = op.input_gradient(grad.to(DEVICE), moved(weight, DEVICE))
    assert found.dtype is dtype
    assert_rows_near(found, grad.double() @ op.dequantize(weight).double(), within)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, of NaN
def test_rows_of_any_size_do_not_affect_each_other():
    weight, x = random_weight(70, 300, rotated=True), torch.randn(7, 300)
    x *= torch.tensor([1e30, 1e-30, 0, 1, 7e4, 1, 1])[:, None]
    x[3, 5] = 1e6
    check_product(weight, x)
    expected = gpu.multiply(x.to(DEVICE), moved(weight, DEVICE), None)
    x[5, 299], x[6, 0] = torch.nan, torch.inf
    found = gpu.multiply(x.to(DEVICE), moved(weight, DEVICE), None)
    assert found[:5].equal(expected[:5]) and found[5:].isnan().all()


def test_inputs_that_are_strided_or_unaligned():
    weight, memory = moved(random_weight(70, 64), DEVICE), torch.randn(400, device=DEVICE)
    for x in memory[:192].view(3, 64), memory[1:193].view(3, 64), memory[:192].view(64, 3).T, memory[:64].expand(3, 64):
        assert gpu.multiply(x, weight, None).equal(gpu.multiply(x.contiguous().clone(), weight, None))


def test_a_freed_storage_raises():
    weight = moved(random_weight(70, 64), DEVICE)
    weight.scales.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed or resized"):
        gpu.multiply(torch.ones(1, 64, device=DEVICE), weight, None)


@pytest.mark.parametrize(
    ("pairs", "is_sorted"), [(1, True), (8, True), (37, False), (150, True), pytest.param(3000, True, marks=needs_gpu)]
)
def test_each_row_is_that_of_its_expert(pairs, is_sorted):
    weights, x = random_weight(70, 150, experts=5, rotated=True, permuted=True), torch.randn(9, 150)
    rows, experts = torch.randint(9, (pairs,)), torch.randint(1, 5, (pairs,))
    experts = experts.sort().values if is_sorted else experts
    check_grouped_product(weights, x, rows, experts)


def test_a_stack_in_wide_groups():
    weights, x = random_weight(20, 256, ("trellis", 3), experts=3), torch.randn(2, 256)
    rows, experts = torch.tensor([[1, 0, 1], [0, 2, 2]])
    check_grouped_product(weights, x, rows, experts)


def test_the_largest_sums_of_a_wide_group_fit_in_float16():
    weight = random_weight(20, 128, ("uniform", 4))
    weight.column_scales.view(torch.bfloat16).fill_(1)
    check_product(weight, torch.full((1, 128), 1.99))


def test_an_index_out_of_range_gives_nan():
    rows, experts = torch.tensor([[3, -1, 0, 0, 0, 2], [0, 0, 5, -1, 2**62, 4]], device=DEVICE)
    weights = moved(random_weight(70, 150, experts=5, rotated=True, permuted=True), DEVICE)
    found = gpu.multiply_grouped(torch.ones(3, 150, device=DEVICE), weights, rows, experts)
    assert found[:5].isnan().all() and found[5].isfinite().all()


@pytest.mark.parametrize("flags", [[], pytest.param(["--all"], marks=[pytest.mark.slow, pytest.mark.timeout(1800)])])
def test_they_compile_for_ampere_and_hopper_within_their_shared_memory(flags):
    command, environment = [sys.executable, "-m", "tests.gpu.compiling", *flags], os.environ | {"TRITON_INTERPRET": "0"}
    assert "multiply_tiles" in subprocess.check_output(
        command, env=environment, cwd=Path(__file__).parents[2], text=True
    )
