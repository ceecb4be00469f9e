"""Loads a model from its files. Each rank reads only the weights that it needs."""

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from anyshard._progress import Progress, no_progress
from anyshard.convert.calibration.recipes import stored_bytes
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.opening import find_model, skeleton_of
from anyshard.convert.formats.reader import Recipe, read_remaining
from anyshard.convert.opened_model import Opened, open_model
from anyshard.distributed import MeshContext, single_axis_context
from anyshard.hf.fast_path.forward import check_once_per_generate, install_fast_path
from anyshard.hf.parameters import count_packed_parameters
from anyshard.hf.passes.adapting import adapt_to_quantization, adapt_to_sharding, adapt_to_split
from anyshard.hf.passes.earlier_states import accept_any_output_width
from anyshard.hf.passes.reading import read_data_shards, read_quantized_layers, restore_read_weights
from anyshard.hf.passes.replacing import replace_layers
from anyshard.hf.passes.splitting import split_layers
from anyshard.hf.pipeline.stages import StageCut, keep_stage
from anyshard.hf.requantizing import Part, remember_origin
from anyshard.hf.tp_plan import ModelPlan, make_plan, plan_for_formats
from anyshard.layout import check_shares
from anyshard.models.inventory import warn_of_floats
from anyshard.models.matrices import all_matrices, all_tables
from anyshard.models.skeleton import mark_as_initialized
from anyshard.parallel.tensor import Calls
from anyshard.quant import PackedModule, QuantFormat
from anyshard.spec.widths import GroupSize, Widths


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    mesh: DeviceMesh | None = None,
    bits: int | None = None,
    group_size: GroupSize = "auto",
    shares: Sequence[float] | None = None,
    dtype: torch.dtype | str | None = None,
    *,
    method: str | None = None,
    attn_implementation: str | None = None,
    revision: str | None = None,
    layer_bits: Mapping[str, int] | None = None,
    adapter: str | os.PathLike[str] | None = None,
    data_mesh: DeviceMesh | None = None,
    data_shares: Sequence[float] | None = None,
) -> Any:
    """Loads a causal language model from a folder, a GGUF file or the hub, split over `mesh` and quantized to `bits`.

    `dtype` is that of the activations and of the weights that stay in floats: float32 by default, or the
    checkpoint's with "auto". A model that is stored quantized keeps its widths, and needs no `bits`.
    A GGUF file on the hub is named as `repository:Q4_K_M`.
    The output layer gets two more bits. `layer_bits` sets widths by name, as in `{"*.down_proj": 6}`.
    `method` is "trellis" or "uniform". Without it or `group_size`, a layer gets what loses less for its bytes.
    `revision` is a branch, a tag or a commit of a model on the hub.
    `adapter` is one of peft's, in a folder or on the hub, which is merged into the weights.
    With `data_mesh`, a rank reads only its share of the parameters, for `DataParallel(model, data_mesh, shard=True)`.
    Outputs are whole, plain tensors on every rank.
    """
    context = None if mesh is None else single_axis_context(mesh, "a model is split")
    with context.shared_errors() if context else nullcontext():
        widths = Widths(bits, group_size, {} if layer_bits is None else layer_bits, method=method)
    find_folder = partial(find_model, name_or_path, revision, adapter)
    data = _data_axis(data_mesh, data_shares, context)
    with data.context.reporting_failure() if data else nullcontext():
        return load_model(find_folder, mesh, widths, shares, dtype, attn_implementation, data=data).model


class DataAxis(NamedTuple):
    """The ranks among which a model's parameters are sharded for training."""

    context: MeshContext
    shares: Sequence[float]


def _data_axis(mesh: DeviceMesh | None, shares: Sequence[float] | None, split: MeshContext | None) -> DataAxis | None:
    if mesh is None:
        if shares is not None:
            raise ValueError("data_shares needs data_mesh")
        return None
    context = single_axis_context(mesh, "a model is sharded")
    with context.shared_errors():
        shares = check_shares(shares, context.size)
        if context is split and context.size > 1:
            raise ValueError("mesh and data_mesh must be different axes: to shard a model alone, leave mesh out")
    context.require_same("data_shares", shares)
    return DataAxis(context, shares)


class Loaded(NamedTuple):
    model: PreTrainedModel
    formats: dict[str, QuantFormat]  # of the matrices that are quantized
    stored_bytes: int  # of all ranks' weights, as a quantized folder would hold them
    parts: dict[str, Part]  # this rank's, of those matrices


def load_model(
    find_folder: Callable[[], ModelFolder],
    mesh: DeviceMesh | None,
    widths: Widths,
    shares: Sequence[float] | None,
    dtype: torch.dtype | str | None,
    attn_implementation: str | None = None,
    progress: Progress = no_progress,
    recipes: Mapping[str, Recipe] | None = None,
    data: DataAxis | None = None,
) -> Loaded:
    """Runs the passes of loading in order. If one raises on any rank, it raises on all.

    `recipes` spare a float model the pass that chooses them.
    """
    context = None if mesh is None else single_axis_context(mesh, "a model is split")
    with context.shared_errors() if context else nullcontext():
        shares = check_shares(shares, context.size if context else 1)
        folder = find_folder()
        with torch.inference_mode(False):
            model = skeleton_of(folder, dtype, attn_implementation)
    options: dict[str, Any] = {"data_context": data.context, "in_memory": "none"} if data else {}
    with open_model(folder, model, widths, context, shares, progress, recipes=recipes, **options) as opened:
        loaded = read_model(opened, context, shares, progress, data=data)
    if widths.quantizes and not recipes and not opened.stored_format:
        remember_origin(model, find_folder, widths, loaded.parts, context)
    return loaded


def read_model(
    opened: Opened,
    context: MeshContext | None,
    shares: Sequence[float],
    progress: Progress,
    cut: StageCut | None = None,
    data: DataAxis | None = None,
) -> Loaded:
    """The passes that read this rank's part of the model, or of a stage of it, which is split over `context`."""
    model, weights, matrices, recipes, stored_format = opened
    with context.shared_errors() if context else nullcontext():
        formats = opened.formats
        size = stored_bytes(model, weights, formats)
        if cut:
            keep_stage(model, cut)
            matrices = {name: matrices[name] for name in all_matrices(model) | all_tables(model) if name in matrices}
        plan = make_plan(model, shares) if context else ModelPlan()
        # Read this rank's weights: those to quantize, those to split, and the rest.
        weights.report_progress(model, progress, "loading")
        quantized: dict[str, nn.Module] = {}
        parts: dict[str, Part] = {}
        if recipes:
            matrices = restore_read_weights(model, weights, matrices, recipes, context)
            own_formats = {name: formats[name] for name in matrices}
            if context:
                plan = plan_for_formats(plan, model, shares, own_formats, context.device.type == "cpu")
            quantized = read_quantized_layers(model, weights, matrices, plan, recipes, context)
            for name, matrix in matrices.items():
                if isinstance(layer := quantized[name], PackedModule):
                    parts[name] = Part(
                        layer, plan.part_of(name, matrix.outputs, matrix.inputs, context.rank if context else 0)
                    )
            if not stored_format:  # there, what stays in floats was settled when the files were written
                warn_of_floats(model, own_formats, stacklevel=4)
            count_packed_parameters(model, matrices)
            accept_any_output_width(model, matrices, quantized)
        replace_layers(model, {name: layer for name, layer in quantized.items() if name not in plan.layers})
        calls = Calls(context) if context else None
        if calls:
            split_layers(model, calls, None if data else weights, plan, quantized)
        if data:
            read_data_shards(model, weights, *data)
        read_remaining(model, weights, data.context.device if data else context.device if context else "cpu")
        mark_as_initialized(model)

    # Adapt the model's own code to its new layers.
    if has_fast_path := recipes and not cut and not data:
        install_fast_path(model, context, shares)
    if calls:
        adapt_to_split(model, calls, plan)
    if has_fast_path:
        check_once_per_generate(model)
    if recipes:
        adapt_to_quantization(model)
    if data:
        adapt_to_sharding(model)
    return Loaded(model, formats, size, parts)
