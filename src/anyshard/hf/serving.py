"""Gives an engine the native form of a whole causal model, which no other code will change."""

import sys
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from anyshard.decoder import Decoder
from anyshard.distributed import MeshContext
from anyshard.hf.fast_path.forward import base_models
from anyshard.hf.fast_path.layer_code import LayerCode
from anyshard.hf.native_model import BaseModel, describe
from anyshard.hf.native_parts import Unsupported
from anyshard.hf.rotary import changing_rope_types, update_frequencies
from anyshard.hf.tp_plan import ModelPlan


class NativeDecoders(NamedTuple):
    """They are one and the same, unless long sequences have rotary frequencies of their own, as in Phi-3."""

    short: Decoder
    long: Decoder
    long_after: int  # tokens


def native_decoders(
    model: Any, plan: ModelPlan, context: MeshContext | None, all_stages: MeshContext | None = None
) -> NativeDecoders:
    """Every rank calls this, with its own stage, which is split over `context`. `all_stages` is for more than one.

    It raises Unsupported on all if the native decoder cannot run the model on one.
    """
    everyone = all_stages or context
    bases = base_models(model, plan, context)
    if not bases or bases[0].spec.causal_class != type(model).__name__:
        raise Unsupported(f"it does not cover {type(model).__name__}")
    base = bases[0]
    patched = LayerCode(map(type, base.module.modules())).patched_name()
    if any(everyone.all_gather_json(patched) if everyone else [patched]):
        raise Unsupported("a function that it calls has been patched")
    rope_types = changing_rope_types(base)
    if rope_types not in ({}, {None: "longrope"}):
        raise Unsupported("its rotary frequencies change with each token")
    short = _decoder_for(1, base, model, everyone)
    if not rope_types:
        return NativeDecoders(short, short, sys.maxsize)
    long_after = model.config.rope_parameters["original_max_position_embeddings"]
    return NativeDecoders(short, _decoder_for(long_after + 1, base, model, everyone), long_after)


def _decoder_for(length: int, base: BaseModel, model: Any, everyone: MeshContext | None) -> Decoder:
    """Its rotary frequencies are the first rank's, since torch's `pow` may round otherwise on another CPU."""
    if base.spec.rotary:
        rotary = base.module.get_submodule(base.spec.rotary)
        for name, buffer in list(rotary.named_buffers()):
            setattr(rotary, name, buffer.clone())  # an earlier decoder keeps the old one
        update_frequencies(base, torch.tensor([length - 1], device="cpu"))
        if everyone:
            for buffer in rotary.buffers():
                everyone.broadcast(buffer)
    with everyone.shared_errors() if everyone else nullcontext():
        return describe(base, model)
