"""Turns a float model, or one that another tool quantized, into a quantized folder."""

from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from statistics import mode
from typing import Any

import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from anyshard._progress import Progress, no_progress
from anyshard.checkpoint.paths import refuse_url
from anyshard.convert.calibration.corpus import ids_from_model, ids_from_text
from anyshard.convert.calibration.paired import calibrate
from anyshard.convert.calibration.recipes import choose_recipes
from anyshard.convert.calibration.sample import sample_ids
from anyshard.convert.calibration.streaming import StreamedModel
from anyshard.convert.calibration.workspace import Workspace
from anyshard.convert.formats.folder import CALIBRATION_NAME, ModelFolder
from anyshard.convert.formats.matching import match_weights
from anyshard.convert.formats.opening import skeleton_of
from anyshard.convert.formats.reader import Recipe, WeightReader
from anyshard.convert.formats.save_quantized import new_folder, require_free, write_weights
from anyshard.convert.formats.sources import find_source
from anyshard.convert.formats.sources.quantized_folder import QuantizedFolderSource, write_index
from anyshard.hf.pretrained import load_model
from anyshard.models.inventory import warn_of_floats
from anyshard.models.matrices import Matrix
from anyshard.models.widths import Calibration, Widths
from anyshard.quant import PackedWeight, QuantFormat

_DEFAULT_BITS = 4
_WRITER_BITS = 4  # with fewer, a model does not write well enough


def write_quantized(
    folder: ModelFolder,
    widths: Widths,
    output: Path,
    progress: Progress = no_progress,
    calibration: Calibration | None = None,
) -> None:
    """Writes a new or empty folder, which loads only once all its files are complete.

    A float model gets 4 bits unless `widths` says otherwise. Another tool's quantized weights are kept as they are.
    """
    refuse_url(output)
    require_free(output, may_resume=calibration is not None)
    model = skeleton_of(folder, "auto")
    source = find_source(folder)
    stored_format = source.quant_format()
    if isinstance(source, QuantizedFolderSource) or (stored_format and calibration):
        raise ValueError(f"{folder.name} is quantized already: start from the float model")
    if not stored_format and not widths.quantizes:
        widths = replace(widths, bits=_DEFAULT_BITS)
    source.check_widths(widths, model)
    generation_config = folder.generation_config()
    tokenizer = folder.tokenizer() if folder.has_tokenizer() else None
    workspace = None
    with ExitStack() as stack:
        source.open(model, stack)
        weights = match_weights(model, source, folder.name)
        staging = stack.enter_context(new_folder(output, may_resume=calibration is not None))
        matrices = source.quantized_matrices(model)
        if stored_format:
            recipes = {name: weights.stored_recipe(each, source.format_of(name)) for name, each in matrices.items()}
        elif calibration is None:
            recipes = choose_recipes(folder, model, weights, widths, progress)
        else:
            workspace = Workspace(output / CALIBRATION_NAME, _describe(folder, weights, widths, calibration))
            recipes, ids = _prepare(folder, model, weights, widths, calibration, workspace, progress)
            calibrate(StreamedModel(model, weights), recipes, ids, workspace, progress)
        formats = {name: recipe.format for name, recipe in recipes.items()}
        warn_of_floats(model, formats, stacklevel=1)

        def packed_of(name: str) -> PackedWeight:
            return _assemble(name, matrices[name], recipes[name], weights, workspace)

        files = write_weights(model, weights, matrices, packed_of, staging, progress)
        model.config.save_pretrained(staging)
        generation_config.to_json_file(staging / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        usual_bits = widths.bits or mode([each.bits for each in formats.values()] or [_DEFAULT_BITS])
        write_index(staging, stored_format or QuantFormat.unsized(usual_bits, widths.group_size), formats, files)
    if workspace:
        workspace.remove()


def _describe(folder: ModelFolder, weights: WeightReader, widths: Widths, calibration: Calibration) -> dict[str, Any]:
    """What must be the same for a run to resume another."""
    return {
        "the widths": repr(widths),
        "the number of tokens": calibration.tokens,
        "the text": calibration.text and xxhash.xxh3_128_hexdigest(calibration.text.encode()),
        "the model's config": repr(folder.raw_config),
        "the model's weights": [weights.digest(name) for name in sorted(weights.names)],
    }


def _prepare(
    folder: ModelFolder,
    model: PreTrainedModel,
    weights: WeightReader,
    widths: Widths,
    calibration: Calibration,
    workspace: Workspace,
    progress: Progress,
) -> tuple[dict[str, Recipe], Tensor]:
    """The default recipes, and the ids to calibrate on. A resumed run takes those that the first one found."""
    ids = workspace.load("ids")
    if ids is None and calibration.text is not None:
        if not folder.has_tokenizer():
            raise FileNotFoundError(f"{folder.name} has no tokenizer files, so it cannot read a text")
        ids = ids_from_text(folder.tokenizer(), model.config, calibration.text, calibration.tokens)
    if stored := workspace.load("recipes"):
        recipes = {name: Recipe(QuantFormat(**settings), scales) for name, (settings, scales) in stored.items()}
    else:
        recipes = choose_recipes(folder, model, weights, widths, progress, must_run=True)
        workspace.save("recipes", {name: (asdict(each.format), each.column_scales) for name, each in recipes.items()})
    if ids is None:
        wider = {
            name: each._replace(format=replace(each.format, bits=max(each.format.bits, _WRITER_BITS)))
            for name, each in recipes.items()
        }
        writer = load_model(lambda: folder, None, widths, None, None, progress=progress, recipes=wider).model
        ids = ids_from_model(writer, sample_ids(folder, model), calibration.tokens, progress)
    workspace.save("ids", ids)
    return recipes, ids


def _assemble(
    name: str, matrix: Matrix, recipe: Recipe, weights: WeightReader, workspace: Workspace | None
) -> PackedWeight:
    """A matrix as it was calibrated. Whatever of it was not, such as an idle expert, follows its recipe."""
    if workspace is None:
        return weights.packed(matrix, recipe)
    if matrix.experts is None:
        return workspace.load_weight(name, None) or weights.packed(matrix, recipe)
    stack = PackedWeight.empty(recipe.format.sized(matrix.outputs, matrix.inputs), matrix.stack_shape)
    for expert in range(matrix.experts):
        stack.expert(expert).copy_(workspace.load_weight(name, expert) or weights.packed_expert(matrix, recipe, expert))
    return stack
