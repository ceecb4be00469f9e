"""Grows a layer of transformers' `DynamicCache` in place, where its own `update` would copy it for each token."""

import weakref
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from anyshard._buffers import allocate, check_storage

_LEAST_SPARE_TOKENS = 64


class _Reserve:
    """Buffers with room to grow, and the views of them that the cache was last given."""

    def __init__(self, keys: Tensor, values: Tensor) -> None:
        self.key_buffer, self.value_buffer = _with_room(keys), _with_room(values)
        self.keys, self.values = keys, values
        self.rows, self.heads, self.capacity, self.head_dim = self.key_buffer.shape
        self.strides = self.key_buffer.stride()
        self.first = 0  # the first token that a sliding window has not yet left behind

    def views(self, tokens: int) -> tuple[Tensor, Tensor]:
        # `narrow` gives the same views more slowly, and this runs for each layer and token.
        layout = (self.rows, self.heads, tokens, self.head_dim), self.strides, self.first * self.head_dim
        return self.key_buffer.as_strided(*layout), self.value_buffer.as_strided(*layout)


_reserves: weakref.WeakKeyDictionary[object, _Reserve] = weakref.WeakKeyDictionary()


def can_lengthen(cache_layer: Any) -> bool:
    if type(cache_layer) is DynamicSlidingWindowLayer:
        return cache_layer.sliding_window > 1 and not getattr(cache_layer, "record_past", False)
    return type(cache_layer) is DynamicLayer


def lengthen(cache_layer: Any) -> tuple[Tensor, Tensor]:
    """Gives the layer one more token, which is still to be written. Returns the keys and values to attend to."""
    keys, values, reserve = cache_layer.keys, cache_layer.values, _reserves.get(cache_layer)
    tokens = keys.shape[2] + 1
    # Something else, such as a beam search, may have replaced the cache's tensors.
    is_current = reserve is not None and keys is reserve.keys and values is reserve.values
    if reserve is None or not is_current or reserve.first + tokens > reserve.capacity:
        reserve = _reserves[cache_layer] = _Reserve(keys, values)
    kept = attended = reserve.views(tokens)
    if cache_layer.is_sliding:
        cache_layer.cumulative_length += 1
        if tokens >= cache_layer.sliding_window:  # it keeps what the next token will see
            reserve.first += tokens - cache_layer.sliding_window + 1
            kept = reserve.views(cache_layer.sliding_window - 1)
    cache_layer.keys, cache_layer.values = reserve.keys, reserve.values = kept
    return attended


def _with_room(cached: Tensor) -> Tensor:
    check_storage(cached)
    rows, heads, tokens, head_dim = cached.shape
    buffer = allocate((rows, heads, tokens + max(_LEAST_SPARE_TOKENS, tokens // 4), head_dim), torch.float32)
    buffer[:, :, :tokens] = cached
    return buffer
