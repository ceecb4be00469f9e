"""The checks at the native decoder's door, and its sampler. tests/decoder has its results."""

import pytest
import torch
from torch import nn
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from anyshard import _native
from anyshard._kernels import kernel_set
from anyshard.quant import native_format, packed_weight
from tests.native.spoiled import spoiled
from tests.quant.layers import quantized

HIDDEN, HEAD_DIM, INNER, VOCABULARY = 40, 10, 70, 30
HEADS = {"head_dim": HEAD_DIM, "query_count": 4, "kv_count": 2, "queries_per_kv": 2, "first": 0}
REFUSED = (TypeError, ValueError, IndexError)


def linear(inputs, outputs, stacked=1, bias=()):
    quant_format, *tensors, _ = packed_weight(quantized(nn.Linear(inputs, outputs), 8))
    codes, scales, column_scales = (None if each is None else torch.stack([each] * stacked) for each in tensors)
    weight = {"codes": codes, "scales": scales, "column_scales": column_scales}
    return _native.Linear(format=native_format(quant_format), **weight, bias=list(bias), stacked=stacked)


def norm(width=HIDDEN, weight=None):
    weight = torch.ones(width) if weight is None else weight
    return _native.Norm(weight=weight, bias=None, epsilon=1e-6, weight_offset=0.0, subtracts_mean=False)


def router(experts=3, top_k=2, width=HIDDEN):
    return _native.Router(weight=torch.randn(experts, width), experts=experts, top_k=top_k, renormalizes=True)


def mixture(**changes):
    stacks = {"up_proj": [linear(HIDDEN, 2 * INNER, 3)], "down_proj": linear(INNER, HIDDEN, 3)}
    return stacks | {"router": router()} | changes


def model(heads=(), attention=(), mlp=(), layer=(), **changes):
    attention = {
        "heads": _native.HeadCounts(**HEADS | dict(heads)),
        "qkv_proj": [linear(HIDDEN, 8 * HEAD_DIM)],
        "o_proj": linear(4 * HEAD_DIM, HIDDEN),
        "inner": [4 * HEAD_DIM],
        "rotary": 0,
        "scaling": 0.3,
    } | dict(attention)
    mlp = {
        "up_proj": [linear(HIDDEN, 2 * INNER)],
        "down_proj": linear(INNER, HIDDEN),
        "inner": [INNER],
        "activation": _native.Activation(_native.ActivationFunction.SILU),
        "gates": _native.Gates.HALVES,
    } | dict(mlp)
    sublayers = {"attention": _native.Attention(**attention), "mlp": _native.Mlp(**mlp)}
    parts = {
        "rank": 0,
        "hidden": [HIDDEN],
        "tokens": _native.Embedding(table=torch.randn(VOCABULARY, HIDDEN), rows=[VOCABULARY]),
        "rotaries": [_native.Rotary(frequencies=torch.rand(4), scale=1.0)],
        "layers": [_native.Layer(**sublayers, **{"before_attention": norm(), "before_mlp": norm()} | dict(layer))],
        "final_norm": norm(),
    }
    return _native.Model(**parts | changes)


def cache(**changes):
    return _native.Cache(**{"layers": 1, "kv_heads": 2, "head_dim": HEAD_DIM, "bits": 16} | changes)


def step(native=None, own_cache=None, segment=(), **changes):
    segment = _native.Segment(**{"pages": [3, 0], "first_slot": 62, "count": 3, "outputs": 2} | dict(segment))
    arguments = {"segments": [segment], "inputs": [5, 6, 7], "positions": [0, 1, 2], "out": torch.empty(2, HIDDEN)}
    arguments |= {"threads": 2, "peers": None} | changes
    _native.step(kernel_set(), native or model(), own_cache or cache(), **arguments)
    return arguments["out"]


def test_sound_arguments_run():
    assert step().isfinite().all() and step(model(mlp=mixture()), cache(bits=8)).isfinite().all()
    assert step(inputs=torch.full((3, HIDDEN), torch.nan), native=model(mlp=mixture())).isnan().all()


@pytest.mark.parametrize(
    "changes",
    [
        *(lambda each=each: {"heads": each} for each in ({"head_dim": 0}, {"query_count": 5}, {"kv_count": 1})),
        *(lambda each=each: {"heads": each} for each in ({"queries_per_kv": 0}, {"first": 1}, {"first": -2})),
        lambda: {"attention": {"qkv_proj": [linear(HIDDEN + 1, 8 * HEAD_DIM)]}},
        lambda: {"attention": {"qkv_proj": []}},
        lambda: {"attention": {"o_proj": linear(4 * HEAD_DIM, HIDDEN + 1)}},
        lambda: {"attention": {"o_proj": linear(4 * HEAD_DIM, HIDDEN, bias=[torch.ones(41)])}},
        lambda: {"attention": {"inner": []}},
        lambda: {"attention": {"rotary": 1}},
        lambda: {"attention": {"window": 0}},
        lambda: {"attention": {"sinks": torch.ones(3)}},
        lambda: {"attention": {"key_norm": norm()}},
        lambda: {"mlp": {"gates": _native.Gates.NONE}},
        lambda: {"mlp": {"down_proj": linear(INNER + 1, HIDDEN)}},
        lambda: {"mlp": {"router": router()}},
        lambda: {"mlp": mixture(router=router(top_k=4))},
        lambda: {"mlp": mixture(router=router(width=3))},
        lambda: {"mlp": mixture(down_proj=linear(INNER, HIDDEN, 3, [torch.ones(3 * HIDDEN)]))},
        lambda: {"layer": {"after_mlp": norm(41)}},
        lambda: {"rank": 1},
        lambda: {"hidden": [2**62, 2**62]},
        lambda: {"layers": []},
        lambda: {"tokens": _native.Embedding(table=torch.ones(3, HIDDEN), rows=[4])},
        lambda: {"tokens": _native.Embedding(table=linear(HIDDEN, 3), rows=[4])},
        lambda: {"rotaries": [_native.Rotary(frequencies=torch.rand(6), scale=1.0)]},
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


@pytest.mark.parametrize("changes", [{"layers": 2}, {"kv_heads": 1}, {"kv_heads": -1}, {"head_dim": 513}, {"bits": 4}])
def test_a_cache_that_does_not_fit_is_refused(changes):
    with pytest.raises(ValueError):
        step(own_cache=cache(**changes))


def test_spoiled_tensors_are_refused():
    native, keys = model(), torch.ones(2, 3, HEAD_DIM)
    uses = [
        (torch.ones(3, HIDDEN), lambda bad: step(native, inputs=bad)),
        (torch.ones(2, HIDDEN), lambda bad: step(native, out=bad)),
        (torch.ones(HIDDEN), lambda bad: model(final_norm=norm(weight=bad))),
        (keys, lambda bad: cache().write(0, [0], 0, keys, bad)),
        (keys, lambda bad: cache().read(0, [0], 0, bad, keys)),
    ]
    for good, use in uses:
        use(good)
        for bad in spoiled(good):
            with pytest.raises(REFUSED):
                use(bad)


def test_a_weight_that_is_freed_later_is_refused():
    native = model(final_norm=norm(weight=(weight := torch.ones(HIDDEN))))
    weight.untyped_storage().resize_(0)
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
