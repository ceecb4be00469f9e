"""Loads a model from its files. Each rank reads only the weights that it needs."""

import os
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from anyshard._progress import Progress, no_progress
from anyshard.convert.calibration.recipes import choose_recipes, first_ranks_recipes, stored_bytes
from anyshard.convert.comparing import require_same_request, require_same_weights
from anyshard.convert.formats.finding import find_model
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.matching import match_weights
from anyshard.convert.formats.opening import skeleton_of
from anyshard.convert.formats.reader import Recipe, WeightReader, read_remaining
from anyshard.convert.formats.sources import FolderSource, find_source
from anyshard.convert.memory_check import require_memory
from anyshard.distributed import MeshContext, single_axis_context
from anyshard.hf.fast_path.forward import install_fast_path
from anyshard.hf.parameters import count_packed_parameters
from anyshard.hf.passes.adapting import adapt_to_quantization, adapt_to_sharding, adapt_to_split
from anyshard.hf.passes.earlier_states import accept_any_output_width
from anyshard.hf.passes.reading import read_data_shards, read_quantized_layers, restore_read_weights
from anyshard.hf.passes.replacing import replace_layers
from anyshard.hf.passes.splitting import split_layers
from anyshard.hf.pipeline.stages import StageCut, keep_stage
from anyshard.hf.tp_plan import ModelPlan, make_plan, plan_for_formats
from anyshard.layout import check_shares
from anyshard.models.inventory import warn_of_floats
from anyshard.models.matrices import Matrix, all_matrices, all_tables
from anyshard.models.skeleton import compute_buffers, mark_as_initialized
from anyshard.models.widths import Widths
from anyshard.parallel.tensor import Calls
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
    `revision` is a branch, a tag or a commit of a model on the hub.
    `adapter` is one of peft's, in a folder or on the hub, which is merged into the weights.
    With `data_mesh`, a rank reads only its share of the parameters, for `DataParallel(model, data_mesh, shard=True)`.
    Outputs are whole, plain tensors on every rank.
    """
    context = None if mesh is None else single_axis_context(mesh, "a model is split")
    with context.shared_errors() if context else nullcontext():
        widths = Widths(bits, group_size, {} if layer_bits is None else layer_bits)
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
    plan: ModelPlan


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
    with open_model(
        find_folder, context, widths, shares, dtype, attn_implementation, progress, recipes, data
    ) as opened:
        return read_model(opened, context, shares, progress, data=data)


class Opened(NamedTuple):
    """A model whose files have been checked, and whose weights have yet to be read."""

    skeleton: PreTrainedModel
    weights: WeightReader
    matrices: dict[str, Matrix]  # to quantize
    recipes: Mapping[str, Recipe]
    is_stored_quantized: bool


@contextmanager
def open_model(
    find_folder: Callable[[], ModelFolder],
    context: MeshContext | None,
    widths: Widths,
    shares: Sequence[float],
    dtype: torch.dtype | str | None,
    attn_implementation: str | None = None,
    progress: Progress = no_progress,
    recipes: Mapping[str, Recipe] | None = None,
    data: DataAxis | None = None,
) -> Iterator[Opened]:
    """The passes that all ranks take part in, whatever each will hold."""
    shared_errors = context.shared_errors if context else nullcontext
    with ExitStack() as open_files, torch.inference_mode(False), torch.no_grad():
        with shared_errors():
            # Find the files, build the skeleton, and check them against each other.
            folder = find_folder()
            model = skeleton_of(folder, dtype, attn_implementation)
            source = find_source(folder)
            source.check_widths(widths, model)
            source.open(model, open_files)
            weights = match_weights(model, source, folder.name)
            compute_buffers(model)
            model.generation_config = folder.generation_config()
        for axis in filter(None, [context, data and data.context]):
            require_same_request(axis, model, widths, source, shares)
            require_same_weights(axis, model, weights, source)

        # Choose how each matrix is quantized, unless the files say.
        matrices = source.quantized_matrices(model) if widths.quantizes or source.quant_format() else {}
        if not data and widths.size is None:
            formats = {name: source.format_of(name) for name in matrices} if source.quant_format() else None
            require_memory(model, formats or (widths.formats(model, matrices) if widths.quantizes else {}), context)
        if source.quant_format():
            with shared_errors():
                recipes = {name: weights.stored_recipe(each, source.format_of(name)) for name, each in matrices.items()}
                _warn_if_adapter_widens(recipes, source)
        elif widths.quantizes and not recipes:
            choose = partial(first_ranks_recipes, context) if context else choose_recipes
            recipes = choose(folder, model, weights, widths, progress)
        yield Opened(model, weights, matrices, recipes or {}, source.quant_format() is not None)


def _warn_if_adapter_widens(recipes: Mapping[str, Recipe], source: FolderSource) -> None:
    """An adapter that is merged into quantized layers makes them wider than they are stored."""
    widths = [each.format.bits for name, each in recipes.items() if each.format.bits > source.format_of(name).bits]
    if widths:
        warnings.warn(
            f"the adapter widens {len(widths)} of the quantized matrices to {max(widths)} bits, as fewer would lose "
            "most of it: for a smaller model, merge it into the float model and quantize that",
            stacklevel=1,
        )


def read_model(
    opened: Opened,
    context: MeshContext | None,
    shares: Sequence[float],
    progress: Progress,
    cut: StageCut | None = None,
    data: DataAxis | None = None,
) -> Loaded:
    """The passes that read this rank's part of the model, or of a stage of it, which is split over `context`."""
    model, weights, matrices, recipes, is_stored_quantized = opened
    with context.shared_errors() if context else nullcontext():
        formats = {name: recipe.format for name, recipe in recipes.items()}
        size = stored_bytes(model, weights, formats)
        if cut:
            keep_stage(model, cut)
            matrices = {name: matrices[name] for name in all_matrices(model) | all_tables(model) if name in matrices}
        plan = make_plan(model, shares) if context else ModelPlan()
        # Read this rank's weights: those to quantize, those to split, and the rest.
        weights.report_progress(model, progress, "loading")
        quantized: dict[str, nn.Module] = {}
        if recipes:
            matrices = restore_read_weights(model, weights, matrices, recipes, context)
            own_formats = {name: formats[name] for name in matrices}
            if context:
                plan = plan_for_formats(plan, model, shares, own_formats, context.device.type == "cpu")
            quantized = read_quantized_layers(model, weights, matrices, plan, recipes, context)
            if not is_stored_quantized:  # there, what stays in floats was settled when the files were written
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
    if recipes and not cut and not data:
        install_fast_path(model, plan, context)
    if calls:
        adapt_to_split(model, calls, plan)
    if recipes:
        adapt_to_quantization(model)
    if data:
        adapt_to_sharding(model)
    return Loaded(model, formats, size, plan)
