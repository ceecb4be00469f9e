"""Grows a layer of transformers' `DynamicCache` in place, where its own `update` would copy it for each token."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard._buffers import allocate, check_storage

_LEAST_SPARE_TOKENS = 64


class _Reserve(NamedTuple):
    """Buffers with room to grow, and the views of them that the cache was last given."""

    key_buffer: Tensor
    value_buffer: Tensor
    keys: Tensor
    values: Tensor


_reserves: weakref.WeakKeyDictionary[object, _Reserve] = weakref.WeakKeyDictionary()


def lengthen(cache_layer: Any) -> tuple[Tensor, Tensor]:
    """Gives a `DynamicLayer` one more token, which is still to be written. Returns its keys and values."""
    reserve, tokens = _reserves.get(cache_layer), cache_layer.keys.shape[2]
    # Something else, such as a beam search, may have replaced the cache's tensors.
    is_ours = reserve is not None and cache_layer.keys is reserve.keys and cache_layer.values is reserve.values
    if reserve is not None and is_ours and tokens < reserve.key_buffer.shape[2]:
        key_buffer, value_buffer = reserve.key_buffer, reserve.value_buffer
    else:
        key_buffer, value_buffer = _with_room(cache_layer.keys), _with_room(cache_layer.values)
    keys, values = key_buffer.narrow(2, 0, tokens + 1), value_buffer.narrow(2, 0, tokens + 1)
    cache_layer.keys, cache_layer.values = keys, values
    _reserves[cache_layer] = _Reserve(key_buffer, value_buffer, keys, values)
    return keys, values


def _with_room(cached: Tensor) -> Tensor:
    check_storage(cached)
    rows, heads, tokens, head_dim = cached.shape
    buffer = allocate((rows, heads, tokens + max(_LEAST_SPARE_TOKENS, tokens // 4), head_dim), torch.float32)
    buffer[:, :, :tokens] = cached
    return buffer
