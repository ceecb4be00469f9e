"""Loads a model from its files. Each rank reads only the weights that it needs."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, NamedTuple

import torch
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from anyshard._buffers import fingerprint
from anyshard.comm import MeshContext, single_axis_context
from anyshard.layout import check_shares
from anyshard.models.hf.skeleton import build_skeleton
from anyshard.models.io.folder import ModelFolder
from anyshard.models.io.matching import match_weights
from anyshard.models.io.reader import Progress, WeightReader
from anyshard.models.io.sources import find_source
from anyshard.models.passes.adapting import adapt_to_quantization, adapt_to_split
from anyshard.models.passes.reading import read_quantized_layers, read_remaining, replace_layers
from anyshard.models.passes.splitting import read_split_layers
from anyshard.models.plan import ModelPlan, make_plan
from anyshard.quant import QuantFormat


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    mesh: DeviceMesh | None = None,
    bits: int | None = None,
    group_size: int | None = 32,
    shares: Sequence[float] | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    attn_implementation: str | None = None,
) -> Any:
    """Loads a causal language model from a folder or the hub, split over `mesh` and quantized to `bits`.

    `dtype` is that of the activations and of the weights that stay in floats: float32 by default, or the
    checkpoint's with "auto". A folder from `anyshard quantize` needs no `bits`.
    Outputs are whole, plain tensors on every rank.
    """
    return load_model(name_or_path, mesh, bits, group_size, shares, dtype, attn_implementation).model


class Loaded(NamedTuple):
    model: PreTrainedModel
    quant_format: QuantFormat | None


def load_model(
    name_or_path: str | os.PathLike[str],
    mesh: DeviceMesh | None,
    bits: int | None,
    group_size: int | None,
    shares: Sequence[float] | None,
    dtype: torch.dtype | str | None,
    attn_implementation: str | None = None,
    progress: Progress | None = None,
) -> Loaded:
    """Runs the passes of loading in order. If one raises on any rank, it raises on all."""
    context = None if mesh is None else single_axis_context(mesh, "a model is split")
    shared_errors = context.shared_errors if context else nullcontext
    with ExitStack() as open_files, torch.inference_mode(False), torch.no_grad():
        with shared_errors():
            shares = check_shares(shares, context.size if context else 1)
            # Find the files.
            folder = ModelFolder(name_or_path)
            config = folder.config()
            source = find_source(folder)
            quant_format = source.format_for(bits, group_size)
            # Build the skeleton, and plan its split.
            model = build_skeleton(config, dtype, attn_implementation)
            plan = make_plan(model, shares) if context else ModelPlan()
            # Check the files against the skeleton.
            source.open(model, open_files)
            weights = match_weights(model, source, folder.name)
            model.generation_config = folder.generation_config()
        if context:
            _require_same_request(context, model, quant_format, shares)

        with shared_errors():
            # Read this rank's weights: those to quantize, those to split, and the rest.
            weights.report_progress(model, progress)
            quantized = read_quantized_layers(model, weights, plan, quant_format, context) if quant_format else {}
            split = read_split_layers(model, weights, plan, quantized, context) if context else {}
            replace_layers(model, quantized | split)
            read_remaining(model, weights, context)
            checksum = _checksum_of_vectors(weights)
        if context:
            context.require_same("the checksum of the model's weights", checksum)

    # Adapt the model's own code to its new layers.
    if context:
        adapt_to_split(model, plan, context)
    if quant_format:
        adapt_to_quantization(model, plan, context)
    return Loaded(model, quant_format)


def _require_same_request(
    context: MeshContext, model: PreTrainedModel, quant_format: QuantFormat | None, shares: Sequence[float]
) -> None:
    arguments = {"the format": repr(quant_format), "the shares": shares, "the dtype": str(model.dtype)}
    config = {name: repr(value) for name, value in model.config.to_diff_dict().items()}
    config.pop("transformers_version", None)
    context.require_same_entries("the model", arguments | config)


def _checksum_of_vectors(weights: WeightReader) -> int:
    """Norms and biases are small, and tell one fine-tuning of a model from another."""
    return fingerprint([weights.floats(name) for name in sorted(weights.names) if len(weights.info(name).shape) == 1])
