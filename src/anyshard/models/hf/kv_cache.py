"""Grows a layer of transformers' `DynamicCache` in place, where its own `update` would copy it for each token."""

import weakref
from typing import Any

import torch
from torch import Tensor

from anyshard._buffers import allocate, check_storage

_LEAST_SPARE_TOKENS = 64


class _Reserve:
    """Buffers with room to grow, and the views of them that the cache was last given."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.key_buffer, self.value_buffer = _with_room(keys), _with_room(values)
        self.keys, self.values = keys, values
        self.rows, self.heads, self.capacity, self.head_dim = self.key_buffer.shape
        self.strides = self.key_buffer.stride()


_reserves: weakref.WeakKeyDictionary[object, _Reserve] = weakref.WeakKeyDictionary()


def lengthen(cache_layer: Any) -> tuple[Tensor, Tensor]:
    """Gives a `DynamicLayer` one more token, which is still to be written. Returns its keys and values."""
    keys, values, reserve = cache_layer.keys, cache_layer.values, _reserves.get(cache_layer)
    tokens = keys.shape[2]
    # Something else, such as a beam search, may have replaced the cache's tensors.
    if reserve is None or keys is not reserve.keys or values is not reserve.values or tokens >= reserve.capacity:
        reserve = _reserves[cache_layer] = _Reserve(keys, values)
    # `narrow` gives the same views more slowly, and this runs for each layer and token.
    shape = (reserve.rows, reserve.heads, tokens + 1, reserve.head_dim)
    cache_layer.keys = reserve.keys = reserve.key_buffer.as_strided(shape, reserve.strides)
    cache_layer.values = reserve.values = reserve.value_buffer.as_strided(shape, reserve.strides)
    return reserve.keys, reserve.values


def _with_room(cached: Tensor) -> Tensor:
    check_storage(cached)
    rows, heads, tokens, head_dim = cached.shape
    buffer = allocate((rows, heads, tokens + max(_LEAST_SPARE_TOKENS, tokens // 4), head_dim), torch.float32)
    buffer[:, :, :tokens] = cached
    return buffer
