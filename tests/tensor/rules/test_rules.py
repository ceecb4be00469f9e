"""Every registered rule against the dense op, in one process."""

import contextlib
import warnings

import pytest
import torch
from torch.nn import functional

from anyshard.tensor.rules import registry
from tests.opinfo.samples import copied, evaluate, operators, samples_of
from tests.opinfo.validator import Recorder, faults

aten = torch.ops.aten
# These need a GPU. They share their rule with an op that is checked here.
CUDA_ONLY = {
    f"aten::{name}{suffix}"
    for name in (
        "cudnn_batch_norm",
        *(f"_scaled_dot_product_{kind}_attention" for kind in ("flash", "efficient", "cudnn")),
    )
    for suffix in ("", "_backward")
}
# Each rank must get back its own workspace. tests/tensor/test_exchanges.py checks it.
NEEDS_RANKS = {"aten::mkldnn_rnn_layer_backward"}


def calls_that_opinfo_lacks():
    x, whole = torch.rand(4, 6), torch.randint(1, 9, (4, 6))
    for name in ("uniform_", "normal_", "exponential_", "cauchy_", "log_normal_", "random_", "bernoulli_"):
        getattr(x.clone(), name)()
    for make in (torch.rand_like, torch.randn_like, torch.empty_like, torch.poisson, torch._standard_gamma):
        make(x)
    (x.clone().geometric_(0.5), torch.binomial(whole.float(), x), torch.native_dropout(x, 0.5, True), x.multinomial(2))
    (torch.randint_like(x, 5), torch.randint_like(x, 2, 5), x.new_empty(4, 6), x.new_empty_strided((4, 6), (1, 4)))
    (
        whole.clone().__ilshift__(1).__irshift__(1),
        torch.bitwise_left_shift(whole, 1),
        torch.bitwise_right_shift(whole, whole),
    )
    (whole // 2, whole % whole, whole.sum(0), (whole > 4).any(1), (whole > 4).max(0), whole.cumsum(1), whole.argmin())
    (torch.isin(x, 0.5), x.is_same_size(x), torch._assert_async(x.sum()), x.view(torch.int32), x.view(torch.int16))
    (
        aten._reshape_alias(x, (24,), (1,)),
        aten.norm(x, 3),
        aten.norm(x, 1, [0]),
        x.unsafe_split(3),
        x.unsafe_split_with_sizes([1, 3]),
    )
    torch.view_as_complex(x.view(4, 3, 2)).conj_physical().var(0), aten._conj_physical(torch.complex(x, x))
    x.clone().cumsum_(0).tril_().index_fill_(0, torch.tensor([-1, 1]), 2.0).scatter_add_(1, whole % 6, x).addmm_(
        x, torch.rand(6, 6)
    )
    aten._index_put_impl_(x.clone(), [torch.tensor([3, 0, 3])], x[:3], True)
    (x[torch.tensor([[1], [3]]), torch.tensor([0, -1, 2])], x[x > 0.5], x.view(2, 2, 6)[whole[0] % 2, :, whole[1] % 6])
    x.slice_scatter(x[:2], 0, 1, 3), functional.soft_margin_loss(x.clone().requires_grad_(), x).backward()
    functional.pad(x.view(2, 1, 2, 2, 3).requires_grad_(), [1] * 6, "replicate").sum().backward()
    whole.flatten().bincount(), whole[0].bincount(x[0], minlength=20), x.histc(5), x.histc(3, 0.2, 0.7)
    (x > 0.5)._is_all_true(), (x > 0.5)._is_any_true()
    torch._grouped_mm(torch.rand(6, 8), torch.rand(2, 8, 4), torch.tensor([2, 6], dtype=torch.int32))
    torch._sample_dirichlet(x), torch.normal(x, x), aten.normal_functional(x), aten.uniform(x), x.bernoulli(0.5)
    aten._unsafe_index(x, [whole[0] % 4]), aten._unsafe_index_put(x, [torch.tensor([2, 0])], x[:2])
    for line in (whole.flatten(), x.view(1, 24).where(x.view(1, 24) > 0.2, torch.nan), whole.view(12, 2).T.float()):
        line.sort(stable=True, descending=True), line.median(), line.nanmedian(-1), line.median(-1, keepdim=True)
        line.nan_to_num().unique(return_inverse=True, return_counts=True), line.unique_consecutive(return_inverse=True)
    x.flatten().topk(3), x.view(2, 12).topk(1, largest=False), torch._unique(whole)
    image = torch.randn(2, 3, 9, 8, requires_grad=True)
    for mode in ("nearest", "nearest-exact", "bilinear", "bicubic"):
        functional.interpolate(image, scale_factor=2, mode=mode).square().sum().backward()
    functional.interpolate(image, (4, 4), mode="bicubic", antialias=True).square().sum().backward()
    aten._native_batch_norm_legit_no_training(image, None, None, x[0, :3], x[1, :3], 0.1, 1e-5)
    functional.fractional_max_pool2d(image[0], 2, (4, 4)).sum().backward()
    torch.nn.LSTM(8, 4, bidirectional=True)(image[0])[0].square().sum().backward()
    for kv_heads in (1, 2, 6):
        query, key = (torch.randn(2, 6, 5, 4, requires_grad=True), torch.randn(2, kv_heads, 5, 4, requires_grad=True))
        for mask in (None, torch.randn(2, 6, 5, 5), torch.randn(5, 5)):
            functional.scaled_dot_product_attention(
                query, key, key + 1, mask, enable_gqa=True
            ).square().sum().backward()
        functional.scaled_dot_product_attention(query, key, key + 1, is_causal=True, enable_gqa=True).sum().backward()
    for optimizer in (torch.optim.Adam, torch.optim.AdamW, torch.optim.SGD, torch.optim.Adagrad):
        for count, option in ((1, "fused"), (2, "fused"), (1, "foreach"), (2, "foreach")):
            parameters = [torch.nn.Parameter(x.clone()) for _ in range(count)]
            sum(p.square().sum() for p in parameters).backward()
            torch.nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
            optimizer(parameters, **{option: True}).step()


@pytest.fixture(scope="module")
def calls():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        recorder = Recorder(5)
        for op in operators():
            for sample in samples_of(op, 6, seed=0):
                with recorder:
                    for gradients in ("all", None):
                        with contextlib.suppress(RuntimeError, ValueError):  # not every input has a gradient
                            evaluate(sample, gradients)
                            break
        chosen = recorder.calls
        torch.manual_seed(0)
        with Recorder(9) as recorder:
            calls_that_opinfo_lacks()
    for op, each in recorder.calls.items():
        chosen[op] = chosen.get(op, []) + each
    return chosen


def test_the_samples_reach_every_rule(calls):
    assert registry.SHARDING_FUNCTIONS.keys() - {registry.entry_of(op) for op in calls} == CUDA_ONLY | NEEDS_RANKS


@pytest.mark.filterwarnings("ignore")
def test_every_strategy_of_every_rule_gives_the_dense_result(calls):
    found = [next((fault for given in each for fault in faults(op, given)), None) for op, each in calls.items()]
    assert not any(found), "\n".join(filter(None, found))


def test_the_validator_catches_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(
        registry.SHARDING_FUNCTIONS, "aten::mm", lambda call: registry.rule_from("m k, k n -> m n", call, reduce="max")
    )
    registry.sharding_function_of.cache_clear()
    try:
        assert any(faults(aten.mm.default, copied({"self": torch.rand(3, 4), "mat2": torch.rand(4, 2)})))
    finally:
        registry.sharding_function_of.cache_clear()
