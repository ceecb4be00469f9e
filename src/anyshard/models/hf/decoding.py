"""The fast path: runs a quantized decoder layer natively when each sequence has one new token.

Masks, rotary tables, embeddings and the generation loop stay transformers' own. So do prompts. Any other call that
the native code cannot serve takes the layer's own forward, with a warning. Both make the same collectives.
"""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor, nn
from transformers.cache_utils import Cache, DynamicCache

from anyshard import _torch
from anyshard._buffers import check_storage
from anyshard.comm import MeshContext
from anyshard.models.families import DecoderLayerSpec, decoder_layer_spec
from anyshard.models.heads import Heads
from anyshard.models.hf.kv_cache import can_lengthen, lengthen
from anyshard.models.hf.layer_code import LayerCode
from anyshard.models.hf.native_layer import NativeLayer, Unsupported, code_of_modules, describe, require_unpatched
from anyshard.models.hf.snapshot import Snapshot
from anyshard.models.plan import ModelPlan

Arguments = dict[str, Any]


def install_fast_path(model: nn.Module, plan: ModelPlan, context: MeshContext | None) -> None:
    """Replaces the `forward` of each decoder layer that has a spec. Warns if none has."""
    heads = {each.name: each.heads[context.rank] for each in plan.sublayers if each.heads and context}
    layers = {name: (layer, spec) for name, layer in model.named_modules() if (spec := decoder_layer_spec(layer))}
    if not layers:
        warnings.warn(
            f"{type(model).__name__} has no fast path, so it decodes through transformers' slower code", stacklevel=5
        )
    reported: set[str] = set()
    code = LayerCode(type(module) for layer, _ in layers.values() for module in layer.modules())
    for name, (layer, spec) in layers.items():
        layer.forward = _FastForward(name, layer, spec, heads.get(f"{name}.{spec.attention}"), context, code, reported)


class _FastForward:
    """Stands in for one decoder layer's `forward`."""

    def __init__(
        self,
        name: str,
        layer: nn.Module,
        spec: DecoderLayerSpec,
        heads: Heads | None,
        context: MeshContext | None,
        code: LayerCode,
        reported: set[str],
    ) -> None:
        """`reported` holds the reasons that the model's layers have warned of."""
        self.name, self.layer, self.spec, self.context = name, layer, spec, context
        self._heads, self._reported = heads, reported
        self._loaded_modules, self._code = code_of_modules(layer), code
        self.__signature__ = inspect.signature(layer.forward)
        self._argument_names = list(self.__signature__.parameters)[1:]
        self._snapshot: Snapshot | None = None
        self._native: NativeLayer | None = None
        self._unsupported = ""  # why there is no native layer
        self.attention: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None, "_native": None}

    def __call__(self, hidden_states: Tensor, *args: Any, **kwargs: Any) -> Any:
        if hidden_states.shape[1:-1] == (1,):
            arguments = dict(zip(self._argument_names, args), **kwargs) if args else kwargs
            result = _decode(self, hidden_states, arguments)
            if result is not None:
                return result
        return type(self.layer).forward(self.layer, hidden_states, *args, **kwargs)

    def native_layer(self) -> NativeLayer:
        """The native form of the layer as it is now. Raises Unsupported if there is none."""
        if name := self._code.patched_name():
            raise Unsupported(f"a function named {name} that it calls has been patched")
        if self._snapshot is None or not self._snapshot.is_current():
            snapshot = Snapshot(self.layer)
            self._snapshot = self._native = None
            try:
                require_unpatched(self.layer, snapshot, self._loaded_modules)
                self._native = describe(self.layer, self.spec, self._heads)
                self.attention = self.layer.get_submodule(self.spec.attention)
            except Unsupported as reason:
                self._unsupported = str(reason)
            self._snapshot = snapshot
        if self._native is None:
            raise Unsupported(self._unsupported)
        return self._native

    def warn(self, reason: str, cache: Cache) -> None:
        """Warns once for each model and reason. With an empty cache the token is a prompt, which needs no warning."""
        if reason in self._reported:
            return
        index = getattr(getattr(self.layer, self.spec.attention, None), "layer_idx", 0)
        if cache.get_seq_length(index) > 0:
            self._reported.add(reason)
            warnings.warn(f"{self.name} decodes without the fast path, and so more slowly: {reason}", stacklevel=1)


def _decode(forward: _FastForward, x: Tensor, arguments: Arguments) -> Tensor | None:
    """The layer's output, or None, with nothing changed, if the call is not one for the native code."""
    cache = _find_cache(arguments)
    if cache is None:
        return None
    try:
        _require_inference(forward.layer, x)
        native = forward.native_layer()
        _require_known_call(native, forward.attention, x, cache, arguments)
        cos, sin = _rotary_tables(native, x.shape[0], arguments) if forward.spec.has_rotary else (None, None)
    except Unsupported as reason:
        forward.warn(str(reason), cache)
        return None

    rows, attention, context = x.shape[0], forward.attention, forward.context
    x = x.contiguous()
    qkv, out = x.new_empty(rows, native.qkv_size), torch.empty_like(x)
    native.steps.project(x, qkv, cos=cos, sin=sin)

    cache_layer: Any = cache.layers[attention.layer_idx]
    grows_in_place = can_lengthen(cache_layer)
    if grows_in_place:
        keys, values = lengthen(cache_layer)
    else:
        check_storage(cache_layer.keys)
        check_storage(cache_layer.values)
        new_keys, new_values = qkv.view(rows, -1, 1, native.head_dim)[:, -2 * native.kv_heads :].chunk(2, 1)
        keys, values = (each.contiguous() for each in cache.update(new_keys, new_values, attention.layer_idx))
    mask = arguments.get("attention_mask")
    if mask is not None:
        if mask.shape[-1] != keys.shape[2]:
            raise RuntimeError(
                f"the attention mask covers {mask.shape[-1]} tokens, and the cache holds {keys.shape[2]}"
            )
        mask = mask.contiguous()
    native.steps.complete(
        x,
        qkv,
        out,
        keys=keys,
        values=values,
        stores_last=grows_in_place,
        mask=mask,
        softcap=native.softcap,
        all_reduce=context.all_reduce if context else None,
    )
    return out


def _find_cache(arguments: Arguments) -> Cache | None:
    """Goes by the type, as transformers has renamed this argument."""
    for value in arguments.values():
        if isinstance(value, Cache):
            return value
    return None


def _is_plain(tensor: object) -> bool:
    return type(tensor) is Tensor and tensor.dtype is torch.float32 and tensor.is_cpu


def _require_inference(layer: nn.Module, x: Tensor) -> None:
    if layer.training or torch.is_grad_enabled():
        raise Unsupported("it is in training mode, or gradients are enabled")
    if _torch.is_intercepted() or torch.is_autocast_enabled("cpu"):
        raise Unsupported("it runs under a compiler, a tracer, a dispatch mode or autocast")
    if not _is_plain(x):
        raise Unsupported(f"it needs plain float32 activations on the CPU, not {x.dtype} on {x.device}")


def _require_known_call(native: NativeLayer, attention: Any, x: Tensor, cache: Cache, arguments: Arguments) -> None:
    """Raises Unsupported unless the native code knows the call's settings, cache and mask."""
    rows, _, hidden_size = x.shape
    index = attention.layer_idx
    if not rows or hidden_size != native.hidden_size:
        raise Unsupported("its input is empty, or has the wrong width")
    if arguments.get("output_attentions"):
        raise Unsupported("attention weights are asked for")
    if arguments.get("output_router_logits"):
        raise Unsupported("router logits are asked for")
    if type(cache) is not DynamicCache or cache.offloading:
        raise Unsupported(f"its cache is a {type(cache).__name__}, and not a DynamicCache without offloading")

    cache_layer: Any = cache.layers[index] if index < len(cache.layers) else None
    if cache_layer is None or not cache_layer.is_initialized:
        raise Unsupported("its cache is empty")
    shape = cache_layer.keys.shape
    fits = shape[:2] + shape[3:] == (rows, native.kv_heads, native.head_dim) and cache_layer.values.shape == shape
    if not fits or cache_layer.keys.dtype is not torch.float32:
        raise Unsupported("its cache is not float32, or does not fit its heads and rows")

    mask = arguments.get("attention_mask")
    if mask is not None:
        tokens, _ = cache.get_mask_sizes(1, index)
        is_known = type(mask) is Tensor and mask.is_cpu and mask.dtype in (torch.bool, torch.float32)
        if not is_known or mask.shape not in ((rows, 1, 1, tokens), (1, 1, 1, tokens)):
            raise Unsupported("its attention mask is not one row of bool or float32 for each sequence")


def _rotary_tables(native: NativeLayer, rows: int, arguments: Arguments) -> tuple[Tensor, Tensor]:
    cos, sin = arguments["position_embeddings"]
    fits = cos.shape == sin.shape and cos.shape[:-1] in ((1, 1), (rows, 1)) and cos.shape[-1] <= native.head_dim
    if not (fits and _is_plain(cos) and _is_plain(sin)):
        raise Unsupported("its rotary tables are not float32, or do not fit its heads and rows")
    return cos.contiguous(), sin.contiguous()
