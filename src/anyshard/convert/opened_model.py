"""Opens a model in any format: checks its files against its skeleton, and chooses how each matrix is quantized."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import torch
from transformers import PreTrainedModel

from anyshard._progress import Progress, no_progress
from anyshard.convert.calibration.recipes import choose_recipes, first_ranks_recipes
from anyshard.convert.comparing import require_same_request, require_same_weights
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.matching import match_weights
from anyshard.convert.formats.reader import Recipe, WeightReader
from anyshard.convert.formats.sources import FolderSource, find_source
from anyshard.convert.memory_check import require_memory
from anyshard.distributed import MeshContext
from anyshard.models.matrices import Matrix, matrices_to_quantize, requested_formats
from anyshard.models.skeleton import compute_buffers
from anyshard.spec.quant_format import QuantFormat
from anyshard.spec.widths import Widths


class Outline(NamedTuple):
    """What can be told of a model without its weights."""

    skeleton: PreTrainedModel
    formats: dict[str, QuantFormat]  # of the matrices that will be quantized


def outline_of(folder: ModelFolder, skeleton: PreTrainedModel, widths: Widths) -> Outline:
    """For a size in place of bits, it takes the one width that comes nearest."""
    source = find_source(folder)
    source.check_widths(widths, skeleton)
    if source.quant_format():
        return Outline(skeleton, source.expected_formats(skeleton))
    if widths.size is not None:
        widths = replace(widths, size=None, bits=min(8, max(1, 8 * widths.size // skeleton.num_parameters())))
    return Outline(skeleton, requested_formats(widths, skeleton, matrices_to_quantize(skeleton)) if widths.bits else {})


class Opened(NamedTuple):
    """A model whose files have been checked, and whose weights have yet to be read."""

    skeleton: PreTrainedModel
    weights: WeightReader
    matrices: dict[str, Matrix]  # to quantize
    recipes: Mapping[str, Recipe]
    stored_format: QuantFormat | None  # of most weights, if its files are quantized

    @property
    def formats(self) -> dict[str, QuantFormat]:
        return {name: recipe.format for name, recipe in self.recipes.items()}


@contextmanager
def open_model(
    folder: ModelFolder,
    model: PreTrainedModel,
    widths: Widths,
    context: MeshContext | None = None,
    shares: Sequence[float] = (),
    progress: Progress = no_progress,
    *,
    recipes: Mapping[str, Recipe] | None = None,
    data_context: MeshContext | None = None,
    in_memory: Literal["all", "dense", "none"] = "all",
) -> Iterator[Opened]:
    """All ranks call this with the folder's skeleton. It raises if the weights that will be `in_memory` cannot be."""
    shared_errors = context.shared_errors if context else nullcontext
    with ExitStack() as open_files, torch.inference_mode(False), torch.no_grad():
        with shared_errors():
            source = find_source(folder)
            source.check_widths(widths, model)
            source.open(model, open_files)
            weights = match_weights(model, source, folder.name)
            compute_buffers(model)
            model.generation_config = folder.generation_config()
        for axis in filter(None, [context, data_context]):
            require_same_request(axis, model, widths, source, shares)
            require_same_weights(axis, model, weights, source)

        # Choose how each matrix is quantized, unless the files say.
        matrices = source.quantized_matrices(model) if widths.quantizes or source.quant_format() else {}
        if in_memory != "none" and widths.size is None:
            formats = {name: source.format_of(name) for name in matrices} if source.quant_format() else None
            formats = formats or (requested_formats(widths, model, matrices) if widths.quantizes else {})
            require_memory(model, formats, context, counts_experts=in_memory == "all")
        if source.quant_format():
            with shared_errors():
                recipes = {name: weights.stored_recipe(each, source.format_of(name)) for name, each in matrices.items()}
                _warn_if_adapter_widens(recipes, source)
        elif widths.quantizes and not recipes:
            choose = partial(first_ranks_recipes, context) if context else choose_recipes
            recipes = choose(folder, model, weights, widths, progress)
        yield Opened(model, weights, matrices, recipes or {}, source.quant_format())


def _warn_if_adapter_widens(recipes: Mapping[str, Recipe], source: FolderSource) -> None:
    """An adapter that is merged into quantized layers makes them wider than they are stored."""
    widths = [each.format.bits for name, each in recipes.items() if each.format.bits > source.format_of(name).bits]
    if widths:
        warnings.warn(
            f"the adapter widens {len(widths)} of the quantized matrices to {max(widths)} bits, as fewer would lose "
            "most of it: for a smaller model, merge it into the float model and quantize that",
            stacklevel=1,
        )
