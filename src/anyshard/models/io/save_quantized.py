"""Writes a quantized model as a folder, one decoder layer at a time."""

import re
from collections import defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path

from torch import Tensor, nn

from anyshard.checkpoint import save
from anyshard.checkpoint.paths import refuse_url
from anyshard.checkpoint.staging import STAGING_NAME, locked, publish, staging_in
from anyshard.models.blocks import warn_of_floats
from anyshard.models.io.folder import QUANTIZED_INDEX, ModelFolder
from anyshard.models.io.json_files import read_json
from anyshard.models.io.matching import match_weights
from anyshard.models.io.opening import skeleton_of
from anyshard.models.io.reader import Progress, WeightReader
from anyshard.models.io.sources import find_source
from anyshard.models.io.sources.quantized_folder import write_index
from anyshard.models.matrices import Matrix, matrices_to_quantize
from anyshard.models.survey import parent_of
from anyshard.quant import QuantFormat, linear_from_packed


def write_quantized(folder: ModelFolder, quant_format: QuantFormat, output: Path, progress: Progress) -> None:
    """Quantizes a float model into a new or empty folder. It loads only once all its files are complete."""
    refuse_url(output)
    _require_free(output)
    model = skeleton_of(folder, "auto")
    source = find_source(folder)
    if source.quant_format():
        raise ValueError(f"{folder.name} is quantized already: start from the float model")
    generation_config = folder.generation_config()
    tokenizer = folder.tokenizer() if folder.has_tokenizer() else None
    with ExitStack() as stack:
        source.open(model, stack)
        weights = match_weights(model, source, folder.name)
        if output.exists():
            with locked(output):
                _take_back(output)
        else:
            stack.callback(_remove_if_empty, output)
        staging = stack.enter_context(staging_in(output))
        _require_free(output)  # another job may have come first
        stack.callback(_take_back, output)
        files = _write_weights(model, weights, quant_format, staging, progress)
        model.config.save_pretrained(staging)
        generation_config.to_json_file(staging / "generation_config.json")
        if tokenizer is not None:
            tokenizer.save_pretrained(staging)
        write_index(staging, quant_format, files)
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


def _require_free(output: Path) -> None:
    if not output.exists():
        return
    if not output.is_dir() or set(output.iterdir()) - {output / STAGING_NAME} - _half_published(output):
        raise FileExistsError(f"{output} exists and is not an empty folder")


def _write_weights(
    model: nn.Module, weights: WeightReader, quant_format: QuantFormat, staging: Path, progress: Progress
) -> list[str]:
    """Writes a file for each decoder layer and for each module outside them, and returns the files' names."""
    by_file: dict[str, dict[str, nn.Module]] = defaultdict(dict)
    for name, module in model.named_modules():
        up_to_layer_number = re.sub(r"(\.\d+)\..*", r"\1", name)
        by_file[up_to_layer_number][name] = module
    matrices = matrices_to_quantize(model)
    quantized = {model.get_parameter(matrix.parameter) for matrix in matrices.values()}
    warn_of_floats(model, dict.fromkeys(matrices, quant_format), stacklevel=1)

    files: list[str] = []
    for done, modules in enumerate(by_file.values(), 1):
        tensors: dict[str, Tensor] = {}
        for name, module in modules.items():
            own = (*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False))
            tensors |= {key: weights.floats(key) for key, x in own if x not in quantized and key in weights.names}
        for name, matrix in matrices.items():
            if parent_of(matrix.parameter) in modules:
                tensors |= _quantized_module(weights, matrix, quant_format).state_dict(prefix=f"{name}.")
        if tensors:
            files.append(f"quantized-{len(files):05d}.safetensors")
            save(tensors, staging / files[-1])
        progress(done, len(by_file))
    return files


def _quantized_module(weights: WeightReader, matrix: Matrix, quant_format: QuantFormat) -> nn.Module:
    whole = [(0, matrix.outputs)], range(matrix.inputs)
    if matrix.experts is None:
        return linear_from_packed(weights.packed(matrix, quant_format, *whole))
    return weights.stack(matrix, quant_format, *whole)
