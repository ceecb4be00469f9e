"""The fast path: a quantized model runs on the native decoder whenever it is given a cache, as by `generate`.

The output layer and the generation loop stay transformers' own. A call that the decoder cannot serve takes the
model's own forward, on all ranks if on any.
"""

import inspect
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import modeling_outputs
from transformers.cache_utils import Cache

from anyshard import _torch
from anyshard.decoder import Decoder
from anyshard.distributed import MeshContext
from anyshard.hf.fast_path.layer_code import LayerCode
from anyshard.hf.fast_path.paged_cache import follow_pages, require_pageable, to_pages
from anyshard.hf.fast_path.patches import code_of_submodules, require_unpatched
from anyshard.hf.fast_path.snapshot import Snapshot
from anyshard.hf.native_model import BaseModel, describe
from anyshard.hf.native_parts import Unsupported
from anyshard.hf.rotary import update_frequencies
from anyshard.hf.tp_plan import ModelPlan
from anyshard.models.families import decoder_spec

_STEP_TOKENS = 512  # which bounds the memory of a step's activations
_KNOWN_ARGUMENTS = ("input_ids", "inputs_embeds", "attention_mask", "position_ids", "cache_position")
_EXTRA_OUTPUTS = {
    "output_attentions": "attention weights",
    "output_hidden_states": "hidden states",
    "output_router_logits": "router logits",
}


def base_models(model: nn.Module, plan: ModelPlan, context: MeshContext | None) -> list[BaseModel]:
    """The parts of a model that have a spec for the native decoder."""
    heads = {each.name: each.heads[context.rank] for each in plan.sublayers if each.heads and context}
    return [
        BaseModel(module, spec, {key.removeprefix(f"{name}."): own for key, own in heads.items()}, context)
        for name, module in model.named_modules()
        if (spec := decoder_spec(module))
    ]


def install_fast_path(model: nn.Module, plan: ModelPlan, context: MeshContext | None) -> None:
    """Replaces the `forward` of each base model that has a spec. Warns if none has."""
    bases = base_models(model, plan, context)
    if not bases:
        warnings.warn(
            f"{type(model).__name__} has no fast path, so it decodes through transformers' slower code", stacklevel=5
        )
    for base in bases:
        base.module.forward = _FastForward(base)


class _Call(NamedTuple):
    """The arguments of a call that the decoder can serve. Each tensor has a row for each sequence."""

    decoder: Decoder
    inputs: Tensor  # ids or embeddings
    positions: Tensor
    mask: Tensor | None  # of the cached tokens and the new ones


class _FastForward:
    """Stands in for a base model's `forward`."""

    def __init__(self, base: BaseModel) -> None:
        self._base = base
        self._loaded_modules = code_of_submodules(base.module)
        self._code = LayerCode(map(type, base.module.modules()))
        self.__name__, self.__signature__ = "forward", inspect.signature(base.module.forward)
        self._argument_names = list(self.__signature__.parameters)
        self._snapshot: Snapshot | None = None
        self._decoder: Decoder | None = None
        self._unsupported = ""  # why there is no decoder
        self._reported: set[str] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_snapshot": None, "_decoder": None}

    @_torch.never_compiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        arguments = dict(zip(self._argument_names, args), **kwargs)
        # It goes by the type, as transformers has renamed this argument.
        cache = next((value for value in arguments.values() if isinstance(value, Cache)), None)
        if cache is not None and (call := self._agreed_call(cache, arguments)):
            output_class = getattr(modeling_outputs, self._base.spec.output_class)
            return output_class(_decode(call, cache), cache)
        return type(self._base.module).forward(self._base.module, *args, **kwargs)

    def _agreed_call(self, cache: Cache, arguments: dict[str, Any]) -> _Call | None:
        """The call, unless some rank's decoder cannot serve it."""
        call, context = None, self._base.context
        try:
            call = self._checked_call(cache, arguments)
        except Unsupported as reason:
            self._warn(str(reason), cache)
        if context is None or context.size == 1:
            return call
        refusals = torch.tensor([call is None], dtype=torch.int32, device=context.device)
        context.all_reduce(refusals)
        return None if refusals.item() else call

    def _checked_call(self, cache: Cache, arguments: dict[str, Any]) -> _Call:
        _require_inference(self._base.module)
        _require_known_arguments(arguments, self._base.module.config)
        inputs = _inputs(arguments)
        (rows, count), past = inputs.shape[:2], int(cache.get_seq_length())
        positions = _positions(arguments.get("position_ids"), rows, past, count)
        update_frequencies(self._base, positions)
        decoder = self._current_decoder()
        if inputs.ndim == 3 and inputs.shape[2] != decoder.sizes.hidden_size:
            raise Unsupported("its input has the wrong width")
        require_pageable(cache, decoder, rows)
        return _Call(decoder, inputs, positions, _mask(arguments.get("attention_mask"), rows, past + count))

    def _current_decoder(self) -> Decoder:
        """The native form of the model as it is now."""
        if name := self._code.patched_name():
            raise Unsupported(f"a function named {name} that it calls has been patched")
        if self._snapshot is None or not self._snapshot.is_current():
            snapshot = Snapshot(self._base.module)
            self._snapshot = self._decoder = None
            try:
                require_unpatched(self._base.module, self._loaded_modules)
                self._decoder = describe(self._base)
            except Unsupported as reason:
                self._unsupported = str(reason)
            self._snapshot = snapshot
        if self._decoder is None:
            raise Unsupported(self._unsupported)
        return self._decoder

    def _warn(self, reason: str, cache: Cache) -> None:
        """Warns once for each reason. A prompt alone needs no warning, as it is hardly slower."""
        if reason not in self._reported and cache.get_seq_length() > 0:
            self._reported.add(reason)
            name = type(self._base.module).__name__
            warnings.warn(f"{name} decodes without the fast path, and so more slowly: {reason}", stacklevel=1)


def _decode(call: _Call, cache: Cache) -> Tensor:
    """Adds the call's tokens to the cache, and returns their last hidden states."""
    rows = len(call.inputs)
    paddings = [0] * rows if call.mask is None else call.mask.byte().argmax(1).tolist()
    batch, states = to_pages(cache, call.decoder, paddings), []
    columns = max(1, _STEP_TOKENS // rows)
    batch.make_room(call.inputs.shape[1])
    for inputs, positions in zip(call.inputs.split(columns, 1), call.positions.split(columns, 1)):
        count = inputs.shape[1]
        flat = inputs.flatten().tolist() if inputs.ndim == 2 else inputs.contiguous()
        segments, threads = batch.segments(count, call.mask), torch.get_num_threads()
        out = call.decoder.step(batch.pages, segments, flat, positions.flatten().tolist(), rows * count, threads)
        states.append(out.view(rows, count, -1))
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
