"""The checks at the native decoder's door, and its sampler. tests/decoder has its results."""

import numpy as np
import pytest
import torch
from torch import nn
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from anyshard import _native
from anyshard._kernels import kernel_set
from tests.native.parts import (
    EXPERTS,
    HEAD_DIM,
    HIDDEN,
    INNER,
    VOCABULARY,
    attention,
    cache,
    floats,
    linear,
    mlp,
    model,
    moe,
    norm,
    step,
)
from tests.native.spoiled import spoiled

REFUSED = (TypeError, ValueError, IndexError)


def test_sound_arguments_run():
    mixture = model(attention(), moe())
    assert np.isfinite(step()).all() and np.isfinite(step(mixture, cache(bits=8))).all()
    assert np.array_equal(step(kernels=kernel_set(), out=torch.empty(2, HIDDEN)), step())
    assert np.isnan(step(mixture, inputs=torch.full((3, HIDDEN), torch.nan))).all()


@pytest.mark.parametrize(
    "block",
    [
        *(lambda each=each: attention(**each) for each in ({"head_dim": 0}, {"query_heads": 5}, {"kv_heads": 1})),
        *(
            lambda each=each: attention(**each)
            for each in ({"queries_per_kv": 0}, {"first_head": 1}, {"first_head": -2})
        ),
        lambda: attention(qkv_proj=[linear(HIDDEN + 1, 8 * HEAD_DIM)]),
        lambda: attention(o_proj=linear(4 * HEAD_DIM, HIDDEN + 1)),
        lambda: attention(o_proj=linear(4 * HEAD_DIM, HIDDEN, bias=[torch.ones(41)])),
        lambda: attention(inner=[]),
        lambda: attention(rope=1),
        lambda: attention(window=0),
        lambda: attention(sinks=torch.ones(3)),
        lambda: attention(key_norm=norm()),
        lambda: mlp(gates="none"),
        lambda: mlp(down_proj=linear(INNER + 1, HIDDEN)),
        lambda: mlp(down_proj=linear(INNER, HIDDEN, EXPERTS)),
        lambda: mlp(norm=norm(41)),
        lambda: mlp(post_norm=norm(41)),
        lambda: moe(up_proj=[linear(HIDDEN, INNER, EXPERTS), linear(HIDDEN, INNER, EXPERTS - 1)]),
        lambda: moe(top_k=0),
        lambda: moe(top_k=EXPERTS + 1),
        lambda: moe(router_weight=floats(EXPERTS, 3)),
        lambda: moe(router_bias=floats(EXPERTS - 1)),
        lambda: moe(down_proj=linear(INNER, HIDDEN, EXPERTS, [torch.ones(EXPERTS * HIDDEN)])),
    ],
)
def test_a_block_that_does_not_fit_is_refused(block):
    with pytest.raises(ValueError):
        model(block())


@pytest.mark.parametrize(
    "changes",
    [
        lambda: {"rank": 1},
        lambda: {"hidden": [2**62, 2**62]},
        lambda: {"blocks": []},
        lambda: {"tokens": _native.Embedding(table=torch.ones(3, HIDDEN), rows=[4])},
        lambda: {"tokens": _native.Embedding(table=linear(HIDDEN, 3), rows=[4])},
        lambda: {"tokens": _native.Embedding(table=np.ones((3, HIDDEN), np.int16), rows=[4], dtype="float16")},
        lambda: {"tokens": _native.Embedding(table=floats(4, HIDDEN), rows=[4], dtype="bfloat16")},
        lambda: {"tokens": _native.Embedding(table=floats(4, HIDDEN), rows=[4], dtype="float64")},
        lambda: {"ropes": [_native.Rope(frequencies=torch.rand(6), scale=1.0)]},
        lambda: {"output": _native.OutputLayer(linear=linear(HIDDEN, 5), vocabulary=[6])},
    ],
)
def test_parts_that_do_not_fit_are_refused(changes):
    with pytest.raises(ValueError):
        model(**changes())


@pytest.mark.parametrize(
    "changes",
    [
        *({"segment": each} for each in ({"pages": [0]}, {"pages": [0, -1]}, {"pages": [0, 2**60]}, {"count": 2})),
        *({"segment": each} for each in ({"first_slot": -1}, {"first_slot": 2**63 - 1}, {"outputs": 4})),
        {"segment": {"unmasked": [1]}},
        *({"inputs": each} for each in ([5, 6], [5, 6, VOCABULARY], [5, 6, -1], [5, 6, "7"])),
        {"positions": [0]},
        {"segments": [], "inputs": [], "positions": []},
        {"threads": 0},
    ],
    ids=str,
)
def test_a_step_that_does_not_fit_is_refused(changes):
    with pytest.raises(REFUSED):
        step(**changes)


@pytest.mark.parametrize(
    "changes",
    [
        {"layers": 0},
        {"layers": 2},
        {"kv_heads": 1},
        {"kv_heads": -1},
        {"kv_heads": 2**62},
        {"head_dim": 9},
        {"head_dim": 513},
        {"bits": 4},
    ],
)
def test_a_cache_that_does_not_fit_is_refused(changes):
    with pytest.raises(ValueError):
        step(own_cache=cache(**changes))


def test_spoiled_tensors_are_refused():
    native, keys = model(), torch.ones(2, 3, HEAD_DIM)
    uses = [
        (torch.ones(3, HIDDEN), lambda bad: step(native, inputs=bad)),
        (torch.ones(2, HIDDEN), lambda bad: step(native, out=bad)),
        (torch.ones(HIDDEN), lambda bad: model(final_norm=norm(weight=bad))),
        (torch.ones(EXPERTS), lambda bad: model(moe(router_bias=bad))),
        (keys, lambda bad: cache().write(0, [0], 0, keys, bad)),
        (keys, lambda bad: cache().read(0, [0], 0, bad, keys)),
    ]
    for good, use in uses:
        use(good)
        for bad in spoiled(good):
            with pytest.raises(REFUSED):
                use(bad)


def test_a_weight_that_is_freed_later_is_refused():
    weight, sinks = torch.ones(HIDDEN), torch.ones(4)
    for native, tensor in (model(final_norm=norm(weight=weight)), weight), (model(attention(sinks=sinks)), sinks):
        tensor.untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="freed"):
            step(native)


def through_a_cache(keys_and_values, bits=16):
    own, held, pages = cache(bits=bits), torch.empty_like(keys_and_values), range(keys_and_values.shape[2] // 64 + 2)
    own.write(0, pages, 20, *keys_and_values)
    own.read(0, pages, 20, *held)
    return held


@pytest.mark.parametrize(("bits", "bound"), [(16, 2e-4), (8, 1e-2)])
def test_the_cache_holds_any_magnitude(bits, bound):
    torch.manual_seed(0)
    written = torch.randn(2, 2, 100, HEAD_DIM) * torch.logspace(-9, 9, 100)[:, None]
    assert ((through_a_cache(written, bits) - written).norm(dim=-1) / written.norm(dim=-1)).max() < bound


def test_what_is_read_from_the_cache_is_written_back_exactly():
    torch.manual_seed(0)
    # Keys of lengths around that at which the scale doubles.
    lengths = torch.cat([torch.linspace(32600, 32800, 5000), torch.zeros(1)])[:, None]
    held = through_a_cache(nn.functional.normalize(torch.randn(2, 2, 5001, HEAD_DIM), dim=-1) * lengths)
    assert through_a_cache(held).equal(held)


def sample(logits, draw, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    options = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    return _native.sample(kernel_set(), logits, **options, draw=draw)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "min_p"),
    [(1.0, 0, 1.0, 0), (0.7, 20, 0.9, 0), (2.0, 0, 0.5, 0), (1.5, 999, 0.95, 0.1), (1.0, 0, 0.0, 0)],
)
def test_sampling_has_transformers_distribution(temperature, top_k, top_p, min_p):
    logits, draws = 2 * torch.randn(301, generator=torch.Generator().manual_seed(0)), 2000
    scores = logits[None]
    filters = TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 301), TopPLogitsWarper(top_p)
    for warper in (*filters, MinPLogitsWarper(min_p)):
        scores = warper(None, scores)
    tokens = torch.tensor([sample(logits, (i + 0.5) / draws, temperature, top_k, top_p, min_p) for i in range(draws)])
    assert (tokens.bincount(minlength=301) - draws * scores[0].softmax(0)).abs().max() < 1.01
    expected = logits.log_softmax(0)[[7, 0]].tolist()
    assert _native.log_probabilities(kernel_set(), logits, [7, 0]) == pytest.approx(expected, abs=2e-6)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_logits_that_are_not_finite(temperature):
    logits = torch.full((300,), -torch.inf)
    assert sample(logits, 0.5, temperature) == -1
    logits[280] = 0
    assert sample(logits, 0.0, temperature) == sample(logits, 0.999, temperature) == 280
    for bad in (torch.nan, torch.inf):
        logits[299] = bad
        assert sample(logits, 0.5, temperature) == -1
