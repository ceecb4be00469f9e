"""Writes a quantized model as a folder, one layer at a time."""

import json
import re
from collections import defaultdict
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from anyshard.checkpoint import save
from anyshard.checkpoint.staging import STAGING_NAME, publish, staging_in
from anyshard.models.building import Progress
from anyshard.models.folders import QUANTIZED_INDEX, QUANTIZED_VERSION, Folder
from anyshard.models.loading import open_weights, skeleton
from anyshard.models.weights import Weights
from anyshard.quant import QuantFormat, is_linear, is_transposed, linear_shape


def write_quantized(name_or_path: str, quant_format: QuantFormat, output: Path, progress: Progress) -> None:
    """The files appear only once all are complete."""
    folder = Folder(name_or_path)
    _require_free(output)
    model = skeleton(folder, "auto")
    if folder.quantized_as():
        raise ValueError(f"{folder.name} is quantized already: start from the float model")
    with ExitStack() as stack:
        weights = open_weights(folder, model, stack)
        if not output.exists():
            stack.callback(_remove_if_empty, output)
        staging = stack.enter_context(staging_in(output))
        _require_free(output)  # another job may have come first
        layers: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        for name, module in model.named_modules():
            layers[re.sub(r"(\.\d+)\..*", r"\1", name)].append((name, module))
        packed = {module.weight for module in model.modules() if is_linear(module)}
        files: list[str] = []
        for done, modules in enumerate(layers.values(), 1):
            if tensors := {k: x for each in modules for k, x in _stored(*each, weights, quant_format, packed).items()}:
                files.append(f"quantized-{len(files):05d}.safetensors")
                save(tensors, staging / files[-1])
            progress(done, len(layers))
        model.config.save_pretrained(staging)
        folder.generation_config().to_json_file(staging / "generation_config.json")
        if folder.has_tokenizer():
            folder.tokenizer().save_pretrained(staging)
        index = {
            "version": QUANTIZED_VERSION,
            "bits": quant_format.bits,
            "group_size": quant_format.group_size,
            "files": files,
        }
        (staging / QUANTIZED_INDEX).write_text(json.dumps(index, indent=2) + "\n")
        publish(staging, QUANTIZED_INDEX)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


def _require_free(output: Path) -> None:
    if output.exists() and (not output.is_dir() or any(path.name != STAGING_NAME for path in output.iterdir())):
        raise FileExistsError(f"{output} exists and is not an empty folder")


def _stored(
    name: str, module: Any, weights: Weights, quant_format: QuantFormat, packed: set[Tensor]
) -> dict[str, Tensor]:
    own = (*module.named_parameters(name, recurse=False), *module.named_buffers(name, recurse=False))
    tensors = {key: weights.read(key) for key, tensor in own if tensor not in packed and key in weights.shapes}
    if is_linear(module):
        n, k = linear_shape(module)
        layer = weights.quantized(name, replace(quant_format, n=n, k=k), [(0, n)], [(0, k)], is_transposed(module))
        tensors |= layer.state_dict(prefix=f"{name}.")
    return tensors
