"""The native decoder layer on its own: its result against plain PyTorch, and the checks at its door."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from anyshard import _native
from anyshard._kernels import kernel_set
from anyshard.quant import native_format, packed_weight
from tests.native.spoiled import spoiled
from tests.quant.layers import quantized

HIDDEN, HEAD_DIM, HEADS, KV_HEADS, INNER, TOKENS = 40, 10, 4, 2, 70, 5
QKV = (HEADS + 2 * KV_HEADS) * HEAD_DIM
HEAD_COUNTS = {"head_dim": HEAD_DIM, "query_count": HEADS, "kv_count": KV_HEADS, "queries_per_kv": 2, "first": 0}
NORM_WIDTHS = dict.fromkeys(("before_attention", "before_mlp", "after_attention", "after_mlp"), HIDDEN)
NORM_WIDTHS |= dict.fromkeys(("query_norm", "key_norm"), HEAD_DIM)
SHAPES = {
    "qkv_proj": (HIDDEN, QKV),
    "o_proj": (HEADS * HEAD_DIM, HIDDEN),
    "up_proj": (HIDDEN, 2 * INNER),
    "down_proj": (INNER, HIDDEN),
}


def linear(inputs, outputs):
    return quantized(nn.Linear(inputs, outputs), 8).requires_grad_(False)


@pytest.fixture
def parts():
    torch.manual_seed(0)
    norms = {name: nn.RMSNorm(width, 1e-6).requires_grad_(False) for name, width in NORM_WIDTHS.items()}
    for norm in norms.values():
        norm.weight.uniform_(0.5, 1.5)
    return norms | {name: linear(*shape) for name, shape in SHAPES.items()}


def native_part(part):
    if isinstance(part, nn.RMSNorm):
        return _native.Norm(weight=part.weight, bias=None, epsilon=part.eps, weight_offset=0.0, subtracts_mean=False)
    quant_format, codes, scales, column_scales = packed_weight(part)
    return [
        _native.Linear(
            format=native_format(quant_format),
            codes=codes,
            scales=scales,
            column_scales=column_scales,
            bias=[*part.bias.split(7)],
        )
    ]


def native_layer(parts, mixture=None, **counts):
    return _native.DecoderLayer(
        kernel_set(),
        heads=_native.HeadCounts(**HEAD_COUNTS | counts),
        scaling=0.3,
        activation=_native.ActivationFunction.SILU,
        is_gated=True,
        **{name: native_part(part) for name, part in parts.items()} | (mixture or {}),
    )


def tensors_for(rows, mask_dtype=torch.bool):
    angles, allowed = torch.randn(rows, 1, 3).repeat(1, 1, 2), torch.rand(rows, 1, 1, TOKENS) < 0.7
    allowed[..., -1] = True
    return {
        "x": torch.randn(rows, HIDDEN),
        "cos": angles.cos(),
        "sin": angles.sin(),
        "keys": torch.randn(rows, KV_HEADS, TOKENS, HEAD_DIM),
        "values": torch.randn(rows, KV_HEADS, TOKENS, HEAD_DIM),
        "mask": allowed if mask_dtype is torch.bool else allowed.float().log(),
        "qkv": torch.zeros(rows, QKV),
        "out": torch.zeros(rows, HIDDEN),
    }


def run(layer, x, cos, sin, keys, values, mask, qkv, out, all_reduce=None):
    layer.project(x, qkv, cos=cos, sin=sin)
    layer.complete(
        x, qkv, out, keys=keys, values=values, stores_last=True, mask=mask, softcap=0.0, all_reduce=all_reduce
    )
    return out


def reference(parts, x, cos, sin, keys, values, mask, **_):
    def rotated(heads):
        a, b, rest = heads.split([3, 3, HEAD_DIM - 6], -1)
        return torch.cat([torch.cat([a, b], -1) * cos + torch.cat([-b, a], -1) * sin, rest], -1)

    heads = parts["qkv_proj"](parts["before_attention"](x)).view(len(x), -1, HEAD_DIM)
    query, key, value = heads.split([HEADS, KV_HEADS, KV_HEADS], 1)
    keys, values = keys.clone(), values.clone()
    keys[:, :, -1], values[:, :, -1] = rotated(parts["key_norm"](key)), value
    query = rotated(parts["query_norm"](query))[:, :, None]
    attended = functional.scaled_dot_product_attention(query, keys, values, mask, scale=0.3, enable_gqa=True)
    x = x + parts["after_attention"](parts["o_proj"](attended.flatten(1)))
    gate, up = parts["up_proj"](parts["before_mlp"](x)).chunk(2, -1)
    return x + parts["after_mlp"](parts["down_proj"](functional.silu(gate) * up))


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("mask_dtype", [torch.bool, torch.float32])
def test_it_equals_plain_pytorch(rows, mask_dtype, parts):
    tensors = tensors_for(rows, mask_dtype)
    expected = reference(parts, **tensors)
    torch.testing.assert_close(run(native_layer(parts), **tensors), expected, rtol=1e-4, atol=1e-4)


def test_each_step_checks_every_tensor(parts):
    layer, tensors = native_layer(parts), tensors_for(3)
    for name, tensor in tensors.items():
        for bad in spoiled(tensor):
            with pytest.raises((TypeError, ValueError)):
                run(layer, **tensors | {name: bad})


@pytest.mark.parametrize("shape", [(3, KV_HEADS, 0, HEAD_DIM), (2, KV_HEADS, 5, HEAD_DIM), (3, 1, 5, HEAD_DIM), (3,)])
def test_the_cache_must_fit(shape, parts):
    with pytest.raises(ValueError, match="the cache"):
        run(native_layer(parts), **tensors_for(3) | {"keys": torch.zeros(shape), "values": torch.zeros(shape)})


@pytest.mark.parametrize("name", [*SHAPES, *NORM_WIDTHS])
def test_a_wider_part_is_refused(name, parts):
    if name in SHAPES:
        inputs, outputs = SHAPES[name]
        wider = [linear(inputs + 32, outputs), linear(inputs, outputs + 32)]
    else:
        wider = [nn.RMSNorm(NORM_WIDTHS[name] + 1, 1e-6)]
    for part in wider:
        with pytest.raises(ValueError, match="disagree|wrong width"):
            native_layer(parts | {name: part})


@pytest.mark.parametrize("field", HEAD_COUNTS)
@pytest.mark.parametrize("value", [-1, 1, 2**63 - 1])
def test_numbers_of_heads_that_do_not_fit(field, value, parts):
    with pytest.raises(ValueError, match="head|size"):
        native_layer(parts, **{field: value})


def test_weights_outlive_their_tensors_but_not_their_storage(parts):
    layer, tensors = native_layer(parts), tensors_for(1)
    expected = run(layer, **tensors).clone()
    parts["o_proj"].codes.data = torch.zeros(1, dtype=torch.int32)
    assert run(layer, **tensors).equal(expected)
    parts["up_proj"].codes.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="codes has had its storage freed"):
        run(layer, **tensors)


@pytest.mark.parametrize("name", ["x", "out", "down_proj"])
def test_storage_that_is_freed_during_a_collective(name, parts):
    tensors = tensors_for(1)
    victim = tensors[name] if name in tensors else parts[name].codes
    with pytest.raises(ValueError, match="has had its storage freed"):
        run(native_layer(parts), **tensors, all_reduce=lambda _: victim.untyped_storage().resize_(0))


def mixture_of(parts, weight, stacked=3, **changes):
    """Each of its experts is the MLP in `parts`, without the biases."""
    router = _native.Router(**{"weight": weight, "experts": 3, "top_k": 2, "renormalizes": True} | changes)
    mixture = {"router": router}
    for name in ("up_proj", "down_proj"):
        quant_format, *tensors = packed_weight(parts[name])
        stacks = {
            key: torch.stack([each] * stacked) for key, each in zip(("codes", "scales", "column_scales"), tensors)
        }
        mixture[name] = [_native.Linear(format=native_format(quant_format), bias=[], stacked=stacked, **stacks)]
    return mixture


def test_a_mixture_of_equal_experts_is_their_mlp(parts):
    weight, tensors = torch.randn(3, HIDDEN), tensors_for(3)
    parts["up_proj"].bias.zero_()
    parts["down_proj"].bias.zero_()
    layer, expected = native_layer(parts, mixture_of(parts, weight)), reference(parts, **tensors)
    torch.testing.assert_close(run(layer, **tensors), expected, rtol=1e-4, atol=1e-4)
    weight.fill_(torch.nan)
    assert run(layer, **tensors).isnan().all()
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="the router's weight"):
        run(layer, **tensors)


@pytest.mark.parametrize("change", [{"top_k": 0}, {"top_k": 4}, {"experts": 4}, {"experts": -1}, {"stacked": 2}])
def test_a_router_must_fit_its_experts(change, parts):
    with pytest.raises(ValueError, match="router|mixture"):
        native_layer(parts, mixture_of(parts, torch.randn(3, HIDDEN), **change))
