"""Quantized layers and models on one GPU, against the same weights in floats. These skip without a GPU."""

import copy

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import anyshard as ash
from anyshard.quant import QuantizedStack, linear_from_packed, op
from tests.decoder.models import ordinary, random_ids
from tests.gpu.weights import random_weight
from tests.quant.layers import relative_error

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_no_pass_holds_the_whole_weight_in_floats(has_kernels, monkeypatch):
    if not has_kernels:
        monkeypatch.setattr(op, "triton_kernels", lambda *_: None)
    layer = linear_from_packed(random_weight(32768, 8192, rotated=True)).cuda()
    x, weight = torch.randn(3, 8192, device="cuda", requires_grad=True), layer.dequantize()
    expected, grad = x @ weight.T, torch.randn(3, 32768, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    (found := layer(x)).backward(grad)
    assert torch.cuda.max_memory_allocated() - before < weight.nbytes / 2
    assert relative_error(found, expected) < (1e-3 if has_kernels else 1e-2)  # torch's path rounds inputs to int8
    assert relative_error(x.grad, grad @ weight) < 1e-5


@pytest.mark.parametrize(("rows", "n", "k"), [(0, 19, 70), (3, 0, 70), (3, 19, 0)])
def test_empty_sizes(rows, n, k):
    layer, x = ash.QuantizedLinear(k, n).cuda(), torch.ones(rows, k, device="cuda", requires_grad=True)
    nn.init.ones_(layer.bias)
    (found := layer(x)).sum().backward()
    assert found.equal(torch.ones(rows, n, device="cuda")) and x.grad.equal(torch.zeros_like(x))


def test_an_input_on_another_device_raises():
    layer = ash.QuantizedLinear(70, 19)
    with pytest.raises(RuntimeError, match="input is on cuda:0, but the layer is on cpu"):
        layer(torch.ones(70, device="cuda:0"))
    with pytest.raises(RuntimeError, match="input is on cpu, but the layer is on cuda"):
        layer.cuda()(torch.ones(70))


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_compiled_with_gradients(mode):
    model = nn.Sequential(nn.Linear(70, 33), nn.Tanh(), nn.Linear(33, 128)).cuda()
    ash.quantize(model, 4, example_inputs=torch.randn(9, 70, device="cuda")).requires_grad_(False)
    compiled = torch.compile(model, fullgraph=True, mode=mode)
    for _ in range(4):  # CUDA graphs are replayed from the third call on
        x = torch.randn(5, 70, device="cuda", requires_grad=True)
        results = [(y := each(x), *torch.autograd.grad(y.sum(), x)) for each in (compiled, model)]
        assert_close(*results, rtol=1e-3, atol=1e-3)


def test_a_stack_and_its_gradient():
    stack, x = QuantizedStack(random_weight(19, 70, experts=5)).cuda(), torch.randn(3, 70).cuda().requires_grad_()
    rows, experts = torch.tensor([[2, 0, 2], [4, 0, 4]], device="cuda")
    found, expected = stack(x, rows, experts), (stack.dequantize()[experts] @ x[rows, :, None]).squeeze(-1)
    assert relative_error(found, expected) < 1e-3
    assert_close(*(torch.autograd.grad(each.sum(), x) for each in (found, expected)), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2", "granitemoe", "gpt_oss"])
def test_a_quantized_model_moves_to_the_gpu(variant, name):
    model, ids = ash.from_pretrained(variant(name), bits=4), random_ids(2, 9)
    with ordinary():
        expected = model(ids).logits
    model.cuda()
    # Only the CPU rounds activations to int8, which can also change a token's experts.
    assert (model(ids.cuda()).logits.cpu() - expected).norm(dim=-1).median() < 0.03 * expected.norm(dim=-1).median()
    tokens = model.generate(ids.cuda(), max_new_tokens=5, min_new_tokens=5, do_sample=False)
    assert tokens.equal(model.generate(ids.cuda(), max_new_tokens=5, min_new_tokens=5, use_cache=False))


def test_a_quantized_state_moves_between_devices(tmp_path):
    layer = ash.QuantizedLinear.from_linear(nn.Linear(70, 19).cuda(), 5)
    ash.save(layer, tmp_path / "layer")
    for device in ("cpu", "cuda"):
        ash.load(tmp_path / "layer", into=(loaded := ash.QuantizedLinear(70, 19, bits=5).to(device)))
        assert loaded.dequantize().equal(copy.deepcopy(layer).to(device).dequantize())
