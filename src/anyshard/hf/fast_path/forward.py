"""The fast path: a quantized model runs on the native decoder whenever it is given a cache, as by `generate`.

The output layer and the generation loop stay transformers' own. A call that the decoder cannot serve takes the
model's own forward, on all ranks if on any.
"""

import inspect
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import modeling_outputs
from transformers.cache_utils import Cache

from anyshard import _torch
from anyshard._buffers import check_storage
from anyshard._kernels import kernel_set
from anyshard.decoder import Decoder
from anyshard.distributed import MeshContext
from anyshard.hf.fast_path.layer_code import LayerCode
from anyshard.hf.fast_path.module_weights import ModuleWeights, formats_in
from anyshard.hf.fast_path.paged_cache import follow_pages, require_pageable, to_pages
from anyshard.hf.fast_path.snapshot import Snapshot, code_of_submodules, require_unpatched
from anyshard.models.describing import changing_ropes, native_spec, update_rope
from anyshard.models.families import architecture_of
from anyshard.models.families.block_readers import Architecture
from anyshard.spec.blocks import Attention
from anyshard.spec.components import KvShape, Unsupported
from anyshard.tensor import ShardedTensor, get_local
from anyshard.transport.groups import SingleProcess

_STEP_TOKENS = 512  # which bounds the memory of a step's activations
_CACHE_BITS = 16
_KNOWN_ARGUMENTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position")
_EXTRA_OUTPUTS = {
    "output_attentions": "attention weights",
    "output_hidden_states": "hidden states",
    "output_router_logits": "router logits",
}


# Within a call of `generate`: the base models that it has checked, which it does not check again for each token.
_checked: ContextVar[set["_FastForward"] | None] = ContextVar("checked", default=None)


def install_fast_path(model: nn.Module, context: MeshContext | None, shares: Sequence[float]) -> None:
    """Replaces the `forward` of each base model of a native family. Warns if there is none."""
    bases = [(module, architecture) for module in model.modules() if (architecture := architecture_of(module))]
    if not bases:
        warnings.warn(
            f"{type(model).__name__} has no fast path, so it decodes through transformers' slower code", stacklevel=5
        )
    for module, architecture in bases:
        module.forward = _FastForward(module, architecture, context, shares)


def check_once_per_generate(model: Any) -> None:
    vars(model)["generate"] = partial(_generate, vars(model).get("generate") or partial(type(model).generate, model))


def _generate(generate: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    earlier = _checked.set(set())
    try:
        return generate(*args, **kwargs)
    finally:
        _checked.reset(earlier)


class _Native(NamedTuple):
    decoder: Decoder
    kv_shapes: list[KvShape]
    windows: list[int | None]


class _Call(NamedTuple):
    """The arguments of a call that the decoder can serve. Each tensor has a row for each sequence."""

    native: _Native
    inputs: Tensor  # ids or embeddings
    positions: Tensor
    mask: Tensor | None  # of the cached tokens and the new ones


class _FastForward:
    """Stands in for a base model's `forward`."""

    def __init__(
        self, module: Any, architecture: Architecture, context: MeshContext | None, shares: Sequence[float]
    ) -> None:
        self._module, self._context, self._shares = module, context, shares
        self._output_class, self._rope_name = architecture.output_class, architecture.rope
        self._loaded_modules = code_of_submodules(module)
        self._code = LayerCode(map(type, module.modules()))
        self.__name__, self.__signature__ = "forward", inspect.signature(module.forward)
        self._argument_names = list(self.__signature__.parameters)
        self._snapshot: Snapshot | None = None
        self._native: _Native | str = ""  # or why there is none
        self._reported: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None, "_native": ""}

    @_torch.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._argument_names, args), **kwargs)
        # It goes by the type, as transformers has renamed this argument.
        cache = next((value for value in arguments.values() if isinstance(value, Cache)), None)
        if cache is not None and (call := self._agreed_call(cache, arguments)):
            return getattr(modeling_outputs, self._output_class)(_decode(call, cache), cache)
        return type(self._module).forward(self._module, *args, **kwargs)

    def _agreed_call(self, cache: Cache, arguments: dict[str, Any]) -> _Call | None:
        """The call, unless some rank's decoder cannot serve it."""
        call = None
        try:
            call = self._checked_call(cache, arguments)
        except Unsupported as reason:
            self._warn(str(reason), cache)
        return None if self._context and self._context.any_rank(call is None) else call

    def _checked_call(self, cache: Cache, arguments: dict[str, Any]) -> _Call:
        _require_inference(self._module)
        _require_known_arguments(arguments, self._module.config)
        inputs = _inputs(arguments)
        (rows, count), past = inputs.shape[:2], int(cache.get_seq_length())
        positions = _positions(arguments.get("position_ids"), rows, past, count)
        native = self._current(positions)
        if inputs.ndim == 3 and inputs.shape[2] != native.decoder.hidden_size:
            raise Unsupported("its input has the wrong width")
        require_pageable(cache, native.kv_shapes, native.windows, rows)
        return _Call(native, inputs, positions, _mask(arguments.get("attention_mask"), rows, past + count))

    def _current(self, positions: Tensor) -> _Native:
        """The native form of the model as it is now."""
        checked, rope = _checked.get(), getattr(self._module, self._rope_name, None)
        if checked is None or self not in checked or changing_ropes(rope):
            update_rope(rope, positions)
            if name := self._code.patched_name():
                raise Unsupported(f"a function named {name} that it calls has been patched")
            if self._snapshot is None or not self._snapshot.is_current():
                snapshot, self._snapshot = Snapshot(self._module), None
                self._native, self._snapshot = self._build(), snapshot
            if checked is not None:
                checked.add(self)
        if isinstance(self._native, str):
            raise Unsupported(self._native)
        return self._native

    def _build(self) -> _Native | str:
        module, context = self._module, self._context
        weights = ModuleWeights(module, context.rank if context else 0, self._shares)
        group = context.groups[0] if context and context.size > 1 else SingleProcess()
        for tensor in (*module.parameters(), *module.buffers()):  # the model's own code would crash on a freed one
            check_storage(get_local(tensor) if isinstance(tensor, ShardedTensor) else tensor)
        try:
            require_unpatched(module, self._loaded_modules)
            # torch's threads spin between its ops, so threads of the decoder's own would compete with them.
            decoder = Decoder(native_spec(module, formats_in(module)), weights, kernel_set(), group.run_native)
        except (Unsupported, ValueError) as reason:  # the latter if each part is sound, but they do not fit together
            return str(reason)
        windows = [block.window for block in decoder.blocks if isinstance(block, Attention)]
        return _Native(decoder, decoder.kv_shapes(_CACHE_BITS), windows)

    def _warn(self, reason: str, cache: Cache) -> None:
        """Warns once for each reason. A prompt alone needs no warning, as it is hardly slower."""
        if reason not in self._reported and cache.get_seq_length() > 0:
            self._reported.add(reason)
            name = type(self._module).__name__
            warnings.warn(f"{name} decodes without the fast path, and so more slowly: {reason}", stacklevel=1)


def _decode(call: _Call, cache: Cache) -> Tensor:
    """Adds the call's tokens to the cache, and returns their last hidden states."""
    rows = len(call.inputs)
    paddings = [0] * rows if call.mask is None else call.mask.byte().argmax(1).tolist()
    batch, states = to_pages(cache, call.native.kv_shapes, paddings), []
    columns = max(1, _STEP_TOKENS // rows)
    batch.make_room(call.inputs.shape[1])
    for inputs, positions in zip(call.inputs.split(columns, 1), call.positions.split(columns, 1)):
        count = inputs.shape[1]
        flat = inputs.flatten().tolist() if inputs.ndim == 2 else inputs.contiguous()
        segments, threads = batch.segments(count, call.mask), torch.get_num_threads()
        places = positions.flatten().tolist()
        out = call.native.decoder.step(batch.pages, segments, flat, places, rows * count, threads)
        states.append(torch.from_numpy(out).view(rows, count, -1))
        batch.length += count
    follow_pages(cache)
    return states[0] if len(states) == 1 else torch.cat(states, 1)


def _is_plain(tensor: object, *dtypes: torch.dtype) -> bool:
    return type(tensor) is Tensor and tensor.is_cpu and tensor.dtype in dtypes


def _require_inference(module: nn.Module) -> None:
    if module.training or torch.is_grad_enabled():
        raise Unsupported("it is in training mode, or gradients are enabled")
    if _torch.is_intercepted() or torch.is_autocast_enabled("cpu"):
        raise Unsupported("it runs under a compiler, a tracer, a dispatch mode or autocast")


def _require_known_arguments(arguments: dict[str, Any], config: Any) -> None:
    for name, outputs in _EXTRA_OUTPUTS.items():
        if arguments.get(name) or getattr(config, name, False):
            raise Unsupported(f"{outputs} are asked for")
    for name in ("use_cache", "return_dict"):
        is_on = getattr(config, name, True) if arguments.get(name) is None else arguments[name]
        if not is_on:
            raise Unsupported(f"{name} is off")
    known = {*_KNOWN_ARGUMENTS, *_EXTRA_OUTPUTS, "use_cache", "return_dict"}
    for name, value in arguments.items():
        if name not in known and value is not None and not isinstance(value, Cache):
            raise Unsupported(f"it is given {name}")


def _inputs(arguments: dict[str, Any]) -> Tensor:
    ids: Any = arguments.get("input_ids")
    embeddings: Any = arguments.get("inputs_embeds")
    if embeddings is None and _is_plain(ids, torch.int64, torch.int32) and ids.ndim == 2 and ids.numel():
        return ids
    if ids is None and _is_plain(embeddings, torch.float32) and embeddings.ndim == 3 and embeddings.numel():
        return embeddings
    raise Unsupported("its input is not a plain batch of ids, or of float32 embeddings, on the CPU")


def _positions(given: Any, rows: int, past: int, count: int) -> Tensor:
    if given is None:
        given = torch.arange(past, past + count, device="cpu")[None]
    if not _is_plain(given, torch.int64, torch.int32) or given.shape not in ((1, count), (rows, count)):
        raise Unsupported("its positions do not fit its input")
    return given.expand(rows, count)


def _mask(given: Any, rows: int, tokens: int) -> Tensor | None:
    if given is None:
        return None
    if type(given) is not Tensor or not given.is_cpu or given.shape != (rows, tokens):
        raise Unsupported("its attention mask is not one row for each sequence, with a value for each token")
    return None if given.all() else given.bool()
