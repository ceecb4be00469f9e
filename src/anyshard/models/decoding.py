"""Runs a quantized decoder layer natively when each sequence has one new token.

Masks, rotary tables, embeddings and the generation loop stay transformers' own. Any other call, and any layer
with a hook or an adapter, takes the layer's ordinary forward. Both make the same collectives.
"""

import inspect
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicCache, DynamicLayer

from anyshard import _torch
from anyshard._buffers import allocate
from anyshard.comm import MeshContext
from anyshard.models.native_layer import ANATOMIES, NativeLayer
from anyshard.models.planner import Heads, Plan

_float32 = torch.float32


def speed_up_decoding(model: nn.Module, plan: Plan, context: MeshContext | None) -> None:
    heads = {block.name: block.heads[context.rank] for block in plan.blocks if block.heads and context}
    for name, layer in model.named_modules():
        if anatomy := ANATOMIES.get(type(layer).__name__):
            layer.forward = _Forward(layer, heads.get(f"{name}.{anatomy.attention}"), context)


class _Forward:
    def __init__(self, layer: nn.Module, heads: Heads | None, context: MeshContext | None) -> None:
        self._layer, self._heads, self._context = layer, heads, context
        self._kinds = {name: type(module) for name, module in layer.named_modules()}
        self.__signature__ = inspect.signature(layer.forward)
        self._names = list(self.__signature__.parameters)[1:]
        self._described: NativeLayer | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_described": None}

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        x, layer = hidden_states, self._layer
        if _is_plain(x) and x.shape[1:-1] == (1,) and not (torch.is_grad_enabled() or layer.training):
            if self._described is None or not self._described.is_current():
                self._described = NativeLayer(layer, self._heads, self._kinds)
            given = dict(zip(self._names, args), **kwargs) if args else kwargs
            if self._described.native and (result := _decode(self._described, x, given, self._context)) is not None:
                return result
        return type(layer).forward(layer, x, *args, **kwargs)


def _is_plain(tensor: Any) -> bool:
    return type(tensor) is Tensor and tensor.dtype is _float32 and tensor.is_cpu and tensor.is_contiguous()


def _is_usual(layer: NativeLayer, x: Tensor, given: dict[str, Any]) -> bool:
    """Whether the native code knows the call's settings, cache and mask."""
    (rows, _, hidden), cache, config = x.shape, given.get("cache"), layer.attention.config
    if not (type(cache) is DynamicCache and not cache.offloading and rows and hidden == layer.hidden):
        return False
    is_watched = given.get("output_attentions") or config.output_attentions or _torch.is_intercepted()
    if is_watched or torch.is_autocast_enabled("cpu") or config._attn_implementation not in ("sdpa", "eager"):
        return False
    index = layer.attention.layer_idx
    history: Any = cache.layers[index] if index < len(cache.layers) else None
    if history is None or not history.is_initialized or history.keys.dtype is not _float32:
        return False
    shape = history.keys.shape
    if shape[:2] + shape[3:] != (rows, layer.kv_heads, layer.head_width) or history.values.shape != shape:
        return False
    if (mask := given.get("attention_mask")) is None:
        return True
    is_known = type(mask) is Tensor and mask.is_cpu and mask.dtype in (torch.bool, _float32)
    tokens = cache.get_mask_sizes(1, index)[0]
    return is_known and mask.shape in ((rows, 1, 1, tokens), (1, 1, 1, tokens))


def _rotary_addresses(layer: NativeLayer, rows: int, given: dict[str, Any]) -> tuple[int, int, int, int] | None:
    if not layer.anatomy.rotates:
        return 0, 0, 0, 0
    cos, sin = given["position_embeddings"]
    batch, _, rotated = cos.shape
    fits = cos.shape == sin.shape and batch in (1, rows) and rotated <= layer.head_width
    if not (fits and _is_plain(cos) and _is_plain(sin)):
        return None
    return cos.data_ptr(), sin.data_ptr(), rotated * (batch > 1), rotated


def _decode(layer: NativeLayer, x: Tensor, given: dict[str, Any], context: MeshContext | None) -> Tensor | None:
    """None, with nothing changed, if the call is not one for the native code."""
    rows, native, index = x.shape[0], layer.native, layer.attention.layer_idx
    if not (native and _is_usual(layer, x, given) and (rotary := _rotary_addresses(layer, rows, given))):
        return None
    cache, mask = given["cache"], given.get("attention_mask")
    history, mask = cache.layers[index], None if mask is None else mask.contiguous()

    projected, attended, out = x.new_empty(rows, layer.qkv_width), torch.empty_like(x), torch.empty_like(x)
    native.project(rows, x.data_ptr(), *rotary, projected.data_ptr())
    if appends := type(history) is DynamicLayer:
        keys, values = _lengthened(history)
    else:
        new = projected.view(rows, -1, 1, layer.head_width)[:, -2 * layer.kv_heads :].chunk(2, 1)
        keys, values = (each.contiguous() for each in cache.update(*new, index))
    masks = (0, 0, 0) if mask is None else _mask_addresses(mask, keys.shape[2])
    cached = [(each.data_ptr(), *each.stride()[:3]) for each in (keys, values)]
    native.attend(rows, projected.data_ptr(), cached[0], cached[1], keys.shape[2], appends, *masks, attended.data_ptr())
    if context:
        context.all_reduce(attended)
    native.feed_forward(rows, x.data_ptr(), attended.data_ptr(), out.data_ptr())
    if context:
        context.all_reduce(out)
    native.finish(rows, attended.data_ptr(), out.data_ptr())
    return out


def _mask_addresses(mask: Tensor, tokens: int) -> tuple[int, int, int]:
    if mask.shape[-1] != tokens:
        raise RuntimeError(f"the attention mask covers {mask.shape[-1]} tokens, and the cache holds {tokens}")
    address, stride = mask.data_ptr(), tokens * (len(mask) > 1)
    return (address, 0, stride) if mask.dtype is torch.bool else (0, address, stride)


# For each layer of a cache: buffers with room to grow, and the views of them that the cache was last given.
_buffers: weakref.WeakKeyDictionary[Any, tuple[Tensor, Tensor, Tensor, Tensor]] = weakref.WeakKeyDictionary()


def _lengthened(history: Any) -> tuple[Tensor, Tensor]:
    """Gives a cache's layer one more token, still to be written, without copying the others each time."""
    known, tokens = _buffers.get(history), history.keys.shape[2]
    if known and history.keys is known[2] and history.values is known[3] and tokens < known[0].shape[2]:
        keys, values = known[:2]
    else:  # new, full, or changed by something else, such as a beam search
        rows, heads, _, width = history.keys.shape
        keys, values = (allocate((rows, heads, tokens + max(64, tokens // 4), width), _float32) for _ in range(2))
        keys[:, :, :tokens], values[:, :, :tokens] = history.keys, history.values
    history.keys, history.values = views = keys.narrow(2, 0, tokens + 1), values.narrow(2, 0, tokens + 1)
    _buffers[history] = keys, values, *views
    return views
