"""Writes a quantized model as a folder, one decoder layer at a time."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from torch import Tensor, nn

from anyshard._progress import Progress
from anyshard.checkpoint import save
from anyshard.checkpoint.staging import STAGING_NAME, locked, publish, staging_in
from anyshard.convert.formats.folder import CALIBRATION_NAME, QUANTIZED_INDEX
from anyshard.convert.formats.json_files import read_json
from anyshard.convert.formats.reader import WeightReader
from anyshard.models.matrices import Matrix
from anyshard.models.survey import numbered_layer_of, parent_of
from anyshard.quant import PackedWeight, QuantizedStack, linear_from_packed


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


def write_weights(
    model: nn.Module,
    weights: WeightReader,
    matrices: Mapping[str, Matrix],
    packed_of: Callable[[str], PackedWeight],
    staging: Path,
    progress: Progress,
) -> list[str]:
    """Writes a file for each decoder layer and each module outside them. Returns the files' names."""
    by_file: dict[str, dict[str, nn.Module]] = defaultdict(dict)
    for name, module in model.named_modules():
        by_file[numbered_layer_of(name) or name][name] = module
    quantized = {model.get_parameter(matrix.parameter) for matrix in matrices.values()}

    files: list[str] = []
    for done, modules in enumerate(by_file.values(), 1):
        tensors: dict[str, Tensor] = {}
        for name, module in modules.items():
            own = (*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False))
            tensors |= {key: weights.floats(key) for key, x in own if x not in quantized and key in weights.names}
        for name, matrix in matrices.items():
            if parent_of(matrix.parameter) in modules:
                packed = packed_of(name)
                layer = linear_from_packed(packed) if matrix.experts is None else QuantizedStack(packed)
                tensors |= layer.state_dict(prefix=f"{name}.")
        if tensors:
            files.append(f"quantized-{len(files):05d}.safetensors")
            save(tensors, staging / files[-1])
        progress("quantizing", done, len(by_file))
    return files
