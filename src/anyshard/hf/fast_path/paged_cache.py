"""Keeps a `DynamicCache` in the native decoder's pages, for as long as no other code reads its tensors.

Each of its layers changes its class. One whose keys or values are asked for gets them as floats and changes back, and
the decoder's next step takes them in again, with the same bits. Copying a layer leaves it as it is.
"""

import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import Cache, DynamicCache, DynamicLayer, DynamicSlidingWindowLayer

from anyshard._buffers import check_storage
from anyshard.hf.fast_path.batch_cache import BatchCache
from anyshard.spec.components import KvShape, Unsupported

_converting = threading.Lock()  # threads may read one cache at once


def _attribute_in_floats(name: str) -> Any:
    return property(
        lambda layer: getattr(_in_floats(layer), name), lambda layer, value: setattr(_in_floats(layer), name, value)
    )


class _PagedState:
    """What a layer holds of the pages, which all layers share. Edits wait here until all layers are seen to agree."""

    def __init__(self, batch: BatchCache, index: int, first_token: int) -> None:
        self.batch, self.index = batch, index
        self.first_token = first_token  # a sliding window had dropped the earlier ones before they were paged
        self.rows, self.length = list(range(batch.rows)), batch.length


class _Paged(DynamicLayer):
    _state: _PagedState
    keys, values = _attribute_in_floats("keys"), _attribute_in_floats("values")

    def get_seq_length(self) -> int:
        return self._state.length

    def update(self, *args: Any, **kwargs: Any) -> Any:
        return _in_floats(self).update(*args, **kwargs)

    def reset(self) -> None:
        _in_floats(self).reset()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0 or self._state.first_token > 0:
            _in_floats(self).crop(tokens_to_remove)
        else:
            self._state.length = max(0, self._state.length + int(tokens_to_remove))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self._state.rows = [self._state.rows[row] for row in beam_idx.tolist()]

    def __reduce_ex__(self, protocol: Any) -> Any:
        with _converting:
            kind, attributes = _plain_form(self) if isinstance(self, _Paged) else (type(self), vars(self))
        return object.__new__, (kind,), attributes


class _PagedSliding(_Paged, DynamicSlidingWindowLayer):
    cumulative_length = _attribute_in_floats("cumulative_length")


def _plain_form(layer: Any) -> tuple[type, dict[str, Any]]:
    """The class and the attributes that a paged layer would have under transformers' own code."""
    attributes = dict(vars(layer))
    state = attributes.pop("_state")
    count = state.length - state.first_token
    if layer.is_sliding:
        attributes["cumulative_length"] = state.length
        count = count if getattr(layer, "record_past", False) else min(count, layer.sliding_window - 1)
    cropped = state.batch.length - state.length  # which the pages still hold
    for name, tensor in zip(("keys", "values"), state.batch.read(state.index, count + cropped)):
        own = tensor[state.rows, :, :count]
        attributes[name] = (
            own if state.batch.shapes[state.index].heads else own.sum(1, keepdim=True)
        )  # one head of zeros
    return DynamicSlidingWindowLayer if layer.is_sliding else DynamicLayer, attributes


def _in_floats(layer: Any) -> Any:
    """Turns a layer back into what it was, with all its tokens, if it is paged. Returns it."""
    with _converting:
        if isinstance(layer, _Paged):
            kind, attributes = _plain_form(layer)
            vars(layer).update(attributes)
            layer.__class__ = kind
            del layer._state
    return layer


def require_pageable(cache: Cache, shapes: list[KvShape], windows: list[int | None], rows: int) -> None:
    """Raises Unsupported unless `to_pages` can take this cache. It changes nothing that the cache holds."""
    if type(cache) is not DynamicCache or cache.offloading:
        raise Unsupported(f"its cache is a {type(cache).__name__}, and not a DynamicCache without offloading")
    layers: list[Any] = cache.layers
    is_new = not layers and cache.layer_class_to_replicate is DynamicLayer
    if len(layers) != len(shapes) and not is_new:
        raise Unsupported("its cache has another number of layers")
    if _shared_batch(layers, shapes, rows):
        return
    for layer, shape, window in zip(layers, shapes, windows):
        _in_floats(layer)
        is_same_window = type(layer) is DynamicSlidingWindowLayer and layer.sliding_window == window
        if type(layer) is not DynamicLayer and not is_same_window:
            raise Unsupported(f"its cache has a {type(layer).__name__} that does not fit the model")
        if layer.get_seq_length() != cache.get_seq_length():
            raise Unsupported("its cache's layers differ in length")
        if layer.get_seq_length():
            _require_fitting_tensors(layer, shape, rows)


def _require_fitting_tensors(layer: Any, kv: KvShape, rows: int) -> None:
    length = layer.get_seq_length()
    needed = min(length, layer.sliding_window - 1) if layer.is_sliding else length
    for tensor in (layer.keys, layer.values):
        shape = rows, max(1, kv.heads), layer.keys.shape[-2], kv.head_dim
        is_plain = type(tensor) is Tensor and tensor.dtype is torch.float32 and tensor.is_cpu
        if not is_plain or tensor.shape != shape or not needed <= shape[2] <= length:
            raise Unsupported("its cache is not float32, or does not fit its heads and rows")
        check_storage(tensor)


def _shared_batch(layers: Sequence[Any], shapes: list[KvShape], rows: int) -> BatchCache | None:
    """The layers' pages, if all have the same, with the same edits."""
    if not layers or not all(isinstance(layer, _Paged) for layer in layers):
        return None
    first = layers[0]._state
    for index, layer in enumerate(layers):
        state = layer._state
        if (state.batch, state.index, state.rows, state.length) != (first.batch, index, first.rows, first.length):
            return None
    return first.batch if first.batch.shapes == shapes and len(first.rows) == rows else None


def to_pages(cache: Cache, shapes: list[KvShape], paddings: Sequence[int]) -> BatchCache:
    """The pages of a cache, which get its tokens unless they have them. `paddings` has a number for each row."""
    layers: list[Any] = cache.layers
    if batch := _shared_batch(layers, shapes, len(paddings)):
        batch.select(layers[0]._state.rows)
        batch.length = layers[0]._state.length
        follow_pages(cache)
        return batch
    layers += [DynamicLayer() for _ in range(len(shapes) - len(layers))]
    batch, length = BatchCache(shapes, paddings), cache.get_seq_length()
    batch.make_room(length)
    batch.length = length
    for index, layer in enumerate(layers):
        if length:
            batch.write(index, *(each[:, : shapes[index].heads] for each in (layer.keys, layer.values)))
        elif not layer.is_initialized:
            layer.lazy_initialization(*torch.empty(2, 0, dtype=torch.float32, device="cpu"))
        layer._state = _PagedState(batch, index, length - layer.keys.shape[2] if length else 0)
        layer.keys = layer.values = None
        layer.__class__ = _PagedSliding if layer.is_sliding else _Paged
    return batch


def follow_pages(cache: Any) -> None:
    """Gives each layer of a paged cache the rows and the length that its pages now have."""
    batch = cache.layers[0]._state.batch
    rows = list(range(batch.rows))
    for layer in cache.layers:
        layer._state.rows, layer._state.length = rows, batch.length
