"""Decides whether the native decoder can run a model, and gives its spec if so."""

import copy
from collections.abc import Mapping
from typing import Any

import msgspec
import torch
from torch import nn

from anyshard.models.families import architecture_of
from anyshard.models.families.block_readers import Architecture, Modules
from anyshard.models.survey import join
from anyshard.spec.components import Embedding, Linear, Unsupported
from anyshard.spec.model_spec import LongRope, ModelSpec, OutputLayer, Rope
from anyshard.spec.quant_format import QuantFormat

ATTENTIONS = ("sdpa", "eager")  # those that the native decoder computes
_CHANGING_ROPES = ("dynamic", "longrope")


def native_spec(model: Any, formats: Mapping[str, QuantFormat]) -> ModelSpec:
    """Raises Unsupported, with the reason, unless the model is native with these of its matrices quantized.

    It may be a skeleton, or a loaded model. A causal model's spec holds for any length. That of a base model has
    the RoPE frequencies that it has now. A skeleton with no buffers yet gives a spec that serves for planning alone.
    """
    base_name = "" if architecture_of(model) else getattr(model, "base_model_prefix", "")
    architecture = architecture_of(getattr(model, base_name, model))
    if architecture is None or (base_name and architecture.causal_class != type(model).__name__):
        raise Unsupported(f"it does not cover {type(model).__name__}")
    config = model.config
    if not formats:
        raise Unsupported("it is not quantized")
    if model.dtype is not torch.float32:
        raise Unsupported(f"it needs float32 activations, not {model.dtype}")
    if not architecture.applies_to(config):
        raise Unsupported("its family's blocks do not cover its config")
    if not getattr(config, "is_causal", True):  # transformers then gives any family a bidirectional mask
        raise Unsupported("its config turns off the causal mask")
    if config._attn_implementation not in ATTENTIONS:
        raise Unsupported(f"its attention is {config._attn_implementation}")
    try:
        spec = _describe(Modules(model, formats, architecture.norm_weight_offset), base_name, architecture)
        return msgspec.convert(msgspec.to_builtins(spec), ModelSpec)  # which checks the types of the config's values
    except AttributeError as error:
        raise Unsupported(f"it lacks a part that its family's blocks need ({error})") from None
    except (ValueError, TypeError) as error:
        raise Unsupported(str(error)) from None


def _describe(modules: Modules, base: str, architecture: Architecture) -> ModelSpec:
    model: Any = modules.root
    config, count = model.config, len(model.get_submodule(join(base, architecture.layers)))
    if not 0 < count == config.num_hidden_layers:
        raise Unsupported("it has no layers, or not as many as its config says")
    layers = [
        [
            each.read(modules, join(base, f"{architecture.layers}.{index}"), index, config)
            for each in architecture.blocks
        ]
        for index in range(count)
    ]
    output, rope_name = _output_layer(modules, architecture) if base else None, join(base, architecture.rope)
    spec = ModelSpec(
        tokens=_embedding(modules, join(base, architecture.tokens), output),
        positions=_embedding(modules, join(base, architecture.positions), None) if architecture.positions else None,
        input_scale=modules.take(join(base, architecture.input_scale)) if architecture.input_scale else 1.0,
        ropes=_ropes(modules, rope_name, modules.take(rope_name)) if modules.ropes else [],
        long_rope=_long_rope(modules, rope_name) if base and modules.ropes else None,
        layers=layers,
        final_norm=modules.norm(join(base, architecture.final_norm)),
        output=output,
    )
    for name in model.state_dict(keep_vars=True):
        parts = name.split(".")
        if modules.described.isdisjoint(".".join(parts[: length + 1]) for length in range(len(parts))):
            raise Unsupported(f"its family's blocks have no place for {name}")
    return spec


def _output_layer(modules: Modules, architecture: Architecture) -> OutputLayer:
    config, divisor, softcap = modules.root.config, architecture.logit_divisor, architecture.logit_softcap
    return OutputLayer(
        linear=modules.linear("lm_head"),
        divisor=getattr(config, divisor) if divisor else 1.0,
        softcap=(getattr(config, softcap) if softcap else None) or 0.0,
    )


def _embedding(modules: Modules, name: str, output: OutputLayer | None) -> Embedding:
    module, weight, packed = modules.take(name), modules.floats(f"{name}.weight"), None
    if name in modules.formats:
        packed = Linear(name=name, format=modules.format(name).sized(*weight.shape))
    elif output and module.weight is modules.take("lm_head").weight:
        packed = Linear(name=output.linear.name, format=output.linear.format)
    if packed and packed.format.permuted:
        raise Unsupported("an embedding cannot be permuted")
    scale = 1.0 if type(module) is nn.Embedding else getattr(module, "embed_scale", 1.0)
    return Embedding(weight=weight, packed=packed, scale=1.0 if getattr(scale, "is_meta", False) else float(scale))


def _ropes(modules: Modules, name: str, rope: nn.Module) -> list[Rope]:
    return [
        Rope(
            name=f"{name}.{prefix}inv_freq",
            frequencies=[] if (values := getattr(rope, f"{prefix}inv_freq")).is_meta else values.tolist(),
            scale=getattr(rope, f"{prefix}attention_scaling"),
        )
        for prefix in modules.ropes
    ]


def _long_rope(modules: Modules, name: str) -> LongRope | None:
    rope = modules.take(name)
    if not (kinds := changing_ropes(rope)):
        return None
    if kinds != {None: "longrope"}:
        raise Unsupported("its RoPE frequencies change with each token")
    after, rope = rope.config.rope_parameters["original_max_position_embeddings"], copy.deepcopy(rope)
    if not rope.inv_freq.is_meta:
        update_rope(rope, torch.tensor([after], device="cpu"))
    return LongRope(after=after, ropes=_ropes(modules, name, rope))


def changing_ropes(rope: nn.Module | None) -> dict[str | None, str]:
    """The kinds whose frequencies depend on the length, by the type of layer. The key is None where all have one."""
    kinds: Any = getattr(rope, "rope_type", {})
    by_layer = kinds if isinstance(kinds, dict) else {None: kinds}
    return {layer_type: kind for layer_type, kind in by_layer.items() if kind in _CHANGING_ROPES}


def update_rope(rope: Any, positions: torch.Tensor) -> None:
    """Lets a RoPE module choose its frequencies for a call with these positions."""
    for layer_type in changing_ropes(rope):
        rope(torch.empty(0), positions.max().view(1, 1), *([layer_type] if layer_type else []))
