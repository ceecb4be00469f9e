"""A small model for the native decoder, in NumPy arrays, with any part replaced."""

import numpy as np

from anyshard import _native

HIDDEN, HEAD_DIM, INNER, VOCABULARY, EXPERTS = 40, 10, 70, 30, 3
KERNELS = next(iter(_native.load_kernel_sets().values()))


def floats(*shape):
    """The same values for the same shape, so that two models can be compared."""
    return np.random.default_rng(shape).standard_normal(shape, dtype=np.float32)


def packed(inputs, outputs, stacked=1):
    """The arrays of a rotated 4-bit weight, or of a stack."""
    random, panels, blocks = np.random.default_rng([inputs, outputs]), -(-outputs // 16), -(-inputs // 32)
    return {
        "codes": random.integers(-(2**31), 2**31, (stacked, panels, blocks, 4, 16), dtype=np.int32),
        "scales": random.uniform(0.002, 0.01, (stacked, panels, blocks, 16)).astype(np.float16).view(np.int16),
        "column_scales": random.integers(126 << 7, 128 << 7, (stacked, 32 * blocks), dtype=np.int16),
    }


def weight_format(inputs, outputs):
    return _native.Format(n=outputs, k=inputs, lead=0, bits=4, group_blocks=1, zero_point=False)


def linear(inputs, outputs, stacked=1, bias=(), **changes):
    arrays = packed(inputs, outputs, stacked) | changes
    return _native.Linear(format=weight_format(inputs, outputs), **arrays, bias=list(bias), stacked=stacked)


def norm(width=HIDDEN, weight=None):
    weight = np.ones(width, np.float32) if weight is None else weight
    return _native.Norm(weight=weight, bias=None, epsilon=1e-6, weight_offset=0.0, subtracts_mean=False)


def attention(size=HEAD_DIM, **changes):
    heads = {"head_dim": size, "query_heads": 4, "kv_heads": 2, "queries_per_kv": 2, "first_head": 0}
    layers = {"qkv_proj": [linear(HIDDEN, 8 * size)], "o_proj": linear(4 * size, HIDDEN), "inner": [4 * size]}
    return _native.Block("attention", **heads | layers | {"norm": norm(), "rope": 0, "scaling": 0.3} | changes)


def _feed_forward(stacked):
    layers = {"up_proj": [linear(HIDDEN, 2 * INNER, stacked)], "down_proj": linear(INNER, HIDDEN, stacked)}
    return layers | {"norm": norm(), "inner": [INNER], "activation": "silu", "gates": "halves"}


def mlp(**changes):
    return _native.Block("mlp", **_feed_forward(1) | changes)


def moe(**changes):
    router = {"router_weight": floats(EXPERTS, HIDDEN), "top_k": 2, "renormalizes": True}
    return _native.Block("moe", **_feed_forward(EXPERTS) | router | changes)


def model(*given_blocks, **changes):
    parts = {
        "rank": 0,
        "hidden": [HIDDEN],
        "tokens": _native.Embedding(table=floats(VOCABULARY, HIDDEN), rows=[VOCABULARY]),
        "ropes": [_native.Rope(frequencies=floats(4), scale=1.0)],
        "blocks": given_blocks or [attention(), mlp()],
        "final_norm": norm(),
    }
    return _native.Model(**parts | changes)


def cache(layers=1, kv_heads=2, head_dim=HEAD_DIM, bits=16):
    return _native.Cache([(kv_heads, head_dim, bits)] * layers)


def step(native=None, own_cache=None, segment=(), kernels=KERNELS, **changes):
    segment = _native.Segment(**{"pages": [3, 0], "first_slot": 62, "count": 3, "outputs": 2} | dict(segment))
    arguments = {"segments": [segment], "inputs": [5, 6, 7], "positions": [0, 1, 2], "threads": 2, "peers": None}
    arguments |= {"out": np.empty((2, HIDDEN), np.float32)} | changes
    _native.step(kernels, native or model(), own_cache or cache(), **arguments)
    return arguments["out"]


def prefill(native=None, own_cache=None, outputs=100, **changes):
    """A step of 100 tokens, which is enough work for several threads."""
    tokens = {"inputs": [i * i % VOCABULARY for i in range(100)], "positions": range(100)}
    segment, out = {"first_slot": 0, "count": 100, "outputs": outputs}, np.empty((outputs, HIDDEN), np.float32)
    return step(native, own_cache, segment, out=out, **tokens | changes)
