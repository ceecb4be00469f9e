"""Turns a float model, or one that another tool quantized, into a quantized folder."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from anyshard._progress import Progress, no_progress
from anyshard.checkpoint.staging import STAGING_NAME, locked, publish, staging_in
from anyshard.convert.calibration.corpus import ids_from_model, ids_from_text
from anyshard.convert.calibration.paired import calibrate
from anyshard.convert.calibration.recipes import choose_recipes
from anyshard.convert.calibration.sample import sample_ids
from anyshard.convert.calibration.streaming import StreamedModel
from anyshard.convert.calibration.workspace import Workspace
from anyshard.convert.formats.folder import CALIBRATION_NAME, ModelFolder
from anyshard.convert.formats.json_files import read_json
from anyshard.convert.formats.opening import skeleton_of
from anyshard.convert.formats.reader import Recipe, WeightReader
from anyshard.convert.formats.sources import find_source
from anyshard.convert.formats.sources.quantized_folder import QuantizedFolderSource
from anyshard.convert.opened_model import Opened, open_model
from anyshard.convert.text_metadata import text_metadata
from anyshard.convert.writing import FolderWriter
from anyshard.hf.pretrained import load_model
from anyshard.models.describing import native_spec
from anyshard.models.inventory import warn_of_floats
from anyshard.models.matrices import matrices_to_quantize
from anyshard.models.skeleton import build_twin
from anyshard.quant import QuantFormat
from anyshard.spec.components import Unsupported
from anyshard.spec.model_spec import SPEC_VERSION
from anyshard.spec.widths import DEFAULT_BITS, Calibration, Widths
from anyshard.store.converted import SpecFile
from anyshard.store.model_files import QUANTIZED_INDEX, refuse_url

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
        widths = replace(widths, bits=DEFAULT_BITS)
    tokenizer = folder.tokenizer() if folder.has_tokenizer() else None
    workspace = None
    with ExitStack() as stack:
        staging = stack.enter_context(new_folder(output, may_resume=calibration is not None))
        # A calibration chooses its own recipes, or resumes with those that it chose.
        requested = Widths() if calibration else widths
        opened = stack.enter_context(open_model(folder, model, requested, progress=progress, in_memory="none"))
        writer = FolderWriter(opened, progress)
        if calibration:
            workspace = Workspace(output / CALIBRATION_NAME, _describe(folder, opened.weights, widths, calibration))
            recipes, ids = _prepare(folder, model, opened.weights, widths, calibration, workspace, progress)
            calibrate(StreamedModel(model, opened.weights), recipes, ids, workspace, progress)
            opened = opened._replace(matrices=matrices_to_quantize(model), recipes=recipes)
            writer = FolderWriter(opened, progress, workspace.load_weight)
        warn_of_floats(model, opened.formats, stacklevel=1)
        writer.write_folder(staging, widths, tokenizer, _spec_file(folder, opened, tokenizer))
    if workspace:
        workspace.remove()


def _spec_file(folder: ModelFolder, opened: Opened, tokenizer: Any) -> SpecFile | None:
    """For a model that is native when it is loaded in float32, as it is by default."""
    try:
        spec = native_spec(build_twin(opened.skeleton, torch.float32), opened.formats)
    except Unsupported:
        return None
    return SpecFile(version=SPEC_VERSION, text=text_metadata(folder, opened.skeleton.config, tokenizer), model=spec)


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


@contextmanager
def new_folder(output: Path, may_resume: bool) -> Iterator[Path]:
    """Yields a place for a quantized folder's files, and then moves them into `output`, with the index last."""
    with ExitStack() as stack:
        if output.exists():
            with locked(output):
                _take_back(output)
        else:
            stack.callback(_remove_if_empty, output)
        staging = stack.enter_context(staging_in(output))
        require_free(output, may_resume)  # another job may have come first
        stack.callback(_take_back, output)
        yield staging
        publish(staging, QUANTIZED_INDEX)


def _half_published(output: Path) -> set[Path]:
    """The files that a run moved into place before it was stopped. Its index, which goes last, names them."""
    with suppress(OSError, ValueError, KeyError):
        names = {Path(name).parts[0] for name in read_json(output / STAGING_NAME / QUANTIZED_INDEX)["digests"]}
        return {path for path in output.iterdir() if path.name in names}
    return set()


def _take_back(output: Path) -> None:
    for path in _half_published(output):
        path.replace(output / STAGING_NAME / path.name)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def require_free(output: Path, may_resume: bool) -> None:
    """Raises unless `output` is new, or holds only what a stopped run has left."""
    if not output.exists():
        return
    leftovers = {output / STAGING_NAME, output / CALIBRATION_NAME}
    if not output.is_dir() or set(output.iterdir()) - leftovers - _half_published(output):
        raise FileExistsError(f"{output} exists and is not an empty folder")
    if (output / CALIBRATION_NAME).exists() and not may_resume:
        raise FileExistsError(f"{output} holds an unfinished calibration: run its command again, or delete the folder")
