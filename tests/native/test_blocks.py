"""Blocks' fields and state, a rank's panels of a stored weight, and embeddings."""

import queue
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from anyshard import _native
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
    packed,
    prefill,
    step,
)


def test_an_unknown_kind_is_named():
    with pytest.raises(ValueError, match="'mamba' is not one of attention, "):
        _native.Block("mamba", norm=norm())


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("unheard_of", [1, None]),
        ("norm", [None, 1.0, linear(1, 1)]),
        ("top_k", [None, 2.0, True, "2", 2**64, {}]),
        ("scale", [True, "1", 1j]),
        ("renormalizes", [None, 1]),
        ("activation", [None, "relu", b"silu", "\ud800"]),
        ("inner", [INNER, [1.5], [None], [linear(1, 1)]]),
        ("up_proj", [[], [1], [None], [linear(1, 1), 1], linear(1, 1)]),
        ("router_weight", [None, [1.0], np.ones(3), floats(6)[::2]]),
    ],
)
def test_a_bad_field_is_named(name, values):
    for value in values:
        with pytest.raises(ValueError, match=f"'{name}' of the moe block"):
            moe(**{name: value})


def test_an_int_is_a_float_and_none_is_absent():
    found = prefill(model(attention(scale=2, window=None, sinks=None), mlp(scale=None)))
    assert np.array_equal(found, prefill(model(attention(scale=2.0), mlp())))
    assert not np.array_equal(found, prefill())


@pytest.mark.parametrize("outputs", [0, 3])
@pytest.mark.parametrize("kinds", [[mlp, moe], [attention], [moe, attention, attention, mlp, moe]])
def test_dropping_rows_changes_no_output(kinds, outputs):
    native, layers = model(*(kind() for kind in kinds)), kinds.count(attention)
    assert np.array_equal(prefill(native, cache(layers), outputs), prefill(native, cache(layers))[100 - outputs :])


def test_layers_of_the_kv_cache_may_differ():
    blocks = [attention(), mlp(), attention(48, kv_heads=1, queries_per_kv=4, qkv_proj=[linear(HIDDEN, 6 * 48)])]
    layers = [(2, HEAD_DIM, 16), (1, 48, 8)]
    whole, first, second = (_native.Cache(each) for each in (layers, layers[:1], layers[1:]))
    assert whole.page_bytes == first.page_bytes + second.page_bytes

    residual = prefill(model(*blocks[:2], has_last_layer=False), first)
    expected = prefill(model(blocks[2], tokens=None), second, inputs=residual)
    assert np.array_equal(prefill(model(*blocks, has_last_layer=False), whole), expected)
    held = np.empty((2, 2, 1, 100, 48), np.float32)
    whole.read(1, [3, 0], 0, *held[0])
    second.read(0, [3, 0], 0, *held[1])
    assert np.array_equal(*held)
    with pytest.raises(ValueError, match="another model"):
        prefill(model(*blocks), _native.Cache(layers[::-1]))


def channels(inputs, stored, start, count, stacked):
    """Some channels of `linear(inputs, stored, stacked)`, with their bias, read in place."""
    bias = np.ascontiguousarray(floats(stacked, stored)[:, start : start + count])
    panels = {"first_panel": start // 16, "stored_panels": -(-stored // 16)}
    return linear(inputs, count, stacked, bias, **packed(inputs, stored, stacked), **panels)


@pytest.mark.parametrize(("kind", "stacked"), [(mlp, 1), (moe, EXPERTS)])
@pytest.mark.parametrize("inner", [[16, 48], [0, 64]])
def test_ranks_that_share_stored_weights_give_the_same_bits(kind, stacked, inner):
    inboxes = [queue.Queue(), queue.Queue()]

    def run(rank, inner, hidden):
        def peers(own, counts):
            inboxes[1 - rank].put(own)
            other = inboxes[rank].get(timeout=60)
            return np.frombuffer(b"".join([other, own] if rank else [own, other]), np.float32)

        up = [channels(HIDDEN, 128, half + sum(inner[:rank]), inner[rank], stacked) for half in (0, 64)]
        up = up if len(inner) > 1 else [channels(HIDDEN, 128, 0, 128, stacked)]
        down = channels(64, HIDDEN, sum(hidden[:rank]), hidden[rank], stacked)
        native = model(kind(up_proj=up, down_proj=down, inner=inner), rank=rank, hidden=hidden)
        return prefill(native, cache(0), peers=peers)

    expected = run(0, [64], [HIDDEN])
    assert np.isfinite(expected).all()
    with ThreadPoolExecutor(2) as threads:
        for found in threads.map(lambda rank: run(rank, inner, [32, HIDDEN - 32]), range(2)):
            assert np.array_equal(found, expected)


def test_the_lanes_past_the_last_channel_do_not_matter():
    stored = packed(INNER, 80, EXPERTS)
    own = {name: stored[name][:, 1:4].copy() for name in ("codes", "scales")}
    stored["scales"][:, 3, :, HIDDEN % 16 :] = stored["scales"][:, [0, 4]] = -1  # NaN
    in_place = linear(INNER, HIDDEN, EXPERTS, **stored, first_panel=1, stored_panels=5)
    copied = linear(INNER, HIDDEN, EXPERTS, **stored | own)
    assert np.array_equal(*(prefill(model(moe(down_proj=each)), cache(0)) for each in (in_place, copied)))


@pytest.mark.parametrize(
    ("first", "stored"), [(3, 5), (-1, 5), (2**63 - 1, 5), (2**63 - 1, None), (0, None), (0, 4), (0, -1), (0, 2**62)]
)
def test_panels_outside_the_stored_weight_are_refused(first, stored):
    with pytest.raises(ValueError):
        linear(INNER, HIDDEN, **packed(INNER, 80), first_panel=first, stored_panels=stored)


def rows_of(table, count, **options):
    """An embedding's rows, through a block that adds nothing."""
    width = HIDDEN if isinstance(table, _native.Linear) else table.shape[1]
    layers = {"up_proj": [linear(width, 0)], "down_proj": linear(0, width), "inner": [0], "norm": norm(width)}
    tokens = _native.Embedding(table=table, rows=[count], **options)
    native = model(mlp(**layers), hidden=[width], tokens=tokens, final_norm=norm(width), has_last_layer=False)
    segment = {"pages": range(-(-count // 64)), "first_slot": 0, "count": count}
    arguments = {"inputs": list(range(count)), "positions": range(count), "out": np.empty((count, width), np.float32)}
    return step(native, cache(0), segment, **arguments)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_every_16_bit_value_is_read_exactly(dtype):
    bits = np.arange(2**16, dtype=np.uint16).reshape(256, 256)
    expected = bits.view(np.float16) if dtype == "float16" else (bits.astype(np.uint32) << 16).view(np.float32)
    assert np.array_equal(rows_of(bits.view(np.int16), 256, dtype=dtype), expected, equal_nan=True)


def test_a_packed_embedding_may_start_at_a_later_panel():
    whole = rows_of(linear(HIDDEN, 64), 64)
    assert np.array_equal(rows_of(channels(HIDDEN, 64, 16, VOCABULARY, 1), VOCABULARY), whole[16 : 16 + VOCABULARY])
