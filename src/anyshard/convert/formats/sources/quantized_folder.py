"""The folder that `anyshard quantize` writes: each linear layer's state dict in safetensors files, and an index."""

import json
import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import torch
import xxhash
from torch import Tensor
from transformers import PreTrainedModel

from anyshard.checkpoint.readers import FileReader
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.json_files import read_json
from anyshard.convert.formats.sources.safetensors import SafetensorsSource
from anyshard.convert.formats.sources.weight_source import WeightInfo
from anyshard.layout import Ranges, total, whole
from anyshard.models.matrices import Matrix, all_matrices, all_tables
from anyshard.quant import (
    BLOCK,
    PANEL,
    PackedWeight,
    QuantFormat,
    count_panels,
    stored_scales_dtype,
    stored_scales_shape,
    to_panels,
    to_rows,
)
from anyshard.store.file_header import CheckpointError, parsing
from anyshard.store.model_files import QUANTIZED_INDEX, QUANTIZED_VERSION

_LAYER_FIELDS = ("bits", "group_size", "zero_point", "rotated", "permuted", "scheme")


def write_index(folder: Path, quant_format: QuantFormat, formats: Mapping[str, QuantFormat], files: list[str]) -> None:
    """`formats` are those of each matrix, and `files` hold the weights. The index has a digest of every other file."""
    digests = {str(path.relative_to(folder)): _digest_of(path) for path in sorted(folder.rglob("*")) if path.is_file()}
    index = {"version": QUANTIZED_VERSION} | {
        field: getattr(quant_format, field) for field in ("bits", "group_size", "zero_point", "scheme")
    }
    layers = {name: {field: getattr(each, field) for field in _LAYER_FIELDS} for name, each in formats.items()}
    index |= {"layers": layers, "files": files, "digests": digests}
    (folder / QUANTIZED_INDEX).write_text(json.dumps(index, indent=2) + "\n")


def _digest_of(path: Path) -> str:
    if path.suffix != ".safetensors":
        return xxhash.xxh3_64_hexdigest(path.read_bytes())
    with FileReader(path) as reader:
        return reader.digest  # that of its checksums, against which its bytes are checked as they are read


class QuantizedFolderSource(SafetensorsSource):
    def __init__(self, folder: ModelFolder) -> None:
        super().__init__(folder)
        (path,) = folder.files.find_listed([QUANTIZED_INDEX])
        index = read_json(path)
        with parsing(str(path), "content"):
            if index["version"] > QUANTIZED_VERSION:
                raise CheckpointError(f"{folder.name} was written by a newer anyshard: upgrade it")
            # Version 1 has one format for all, and in version 2 layers differ only in their bits and rotation.
            self._format = QuantFormat.as_listed(
                index["bits"], index["group_size"], index.get("zero_point", False), index.get("scheme")
            )
            self._formats = {
                name: replace(self._format, **{field: layer[field] for field in _LAYER_FIELDS if field in layer})
                for name, layer in index.get("layers", {}).items()
            }
            for each in (self._format, *self._formats.values()):
                if not all(type(flag) is bool for flag in (each.zero_point, each.rotated, each.permuted)):
                    raise ValueError("zero_point, rotated and permuted must be true or false")
            self._listed = [str(name) for name in index["files"]]
            self._digests = {str(name): str(digest) for name, digest in index.get("digests", {}).items()}

    @classmethod
    def recognizes(cls, folder: ModelFolder) -> bool:
        return folder.find(QUANTIZED_INDEX) is not None

    def quant_format(self) -> QuantFormat:
        return self._format

    def format_of(self, matrix: str) -> QuantFormat:
        return self._formats.get(matrix, self._format)

    def expected_formats(self, model: PreTrainedModel) -> dict[str, QuantFormat]:
        return super().expected_formats(model) | self._formats

    def files(self) -> list[Path]:
        return self.folder.files.find_listed(self._listed)

    def changed_settings(self) -> list[str]:
        """The files beside the weights, such as the config, that are not as they were written."""
        names = [name for name in self._digests if not name.endswith(".safetensors")]
        if outside := [name for name in names if Path(name).is_absolute() or ".." in Path(name).parts]:
            raise CheckpointError(f"{QUANTIZED_INDEX} of {self.folder.name} names {outside[0]}, outside the folder")
        paths = {name: self.folder.find(name) for name in names}
        return [name for name, path in paths.items() if path is None or _digest_of(path) != self._digests[name]]

    def _check_files(self, model: PreTrainedModel) -> None:
        """Raises unless the open files are all those that were written together."""
        for name, reader in self._files.items():
            if self._digests and reader.digest != self._digests.get(name):
                raise CheckpointError(
                    f"{reader.source} is not the file that {QUANTIZED_INDEX} lists: it is another model's"
                )
        unlisted = [name for name in self._digests if name.endswith(".safetensors") and name not in self._files]
        if not self._digests:  # an index may have none
            modules = dict(model.named_modules())
            for path in sorted(self.folder.config_path.parent.glob("quantized-*.safetensors")):
                with FileReader(path) as reader:
                    names = reader.header.entries.keys() - self.weights.keys()
                if any(name.rpartition(".")[0] in modules for name in names):
                    unlisted.append(path.name)
        if unlisted:
            raise CheckpointError(f"{unlisted[0]} of {self.folder.name} is missing from the files in {QUANTIZED_INDEX}")

    def open(self, model: PreTrainedModel, open_files: ExitStack) -> None:
        """Lists each layer's stored tensors as one quantized `weight`."""
        self._set_tensors(self.open_files(open_files))
        self._check_files(model)
        if changed := self.changed_settings():
            warnings.warn(f"{', '.join(changed)} of {self.folder.name} changed after it was quantized", stacklevel=4)
        self._stored = self.weights
        matrices = all_matrices(model).items()
        self._matrices = {name: each for name, each in matrices if each.parameter not in self._stored}
        self._matrices |= {name: each for name, each in all_tables(model).items() if name in self._formats}
        weights = dict(self._stored)
        for name, matrix in self._matrices.items():
            layer_format = self.format_of(name).sized(matrix.outputs, matrix.inputs)
            stack_shape = matrix.stack_shape
            self._require(f"{name}.codes", WeightInfo(stack_shape + layer_format.codes_shape, torch.int32))
            self._require(
                f"{name}.scales",
                WeightInfo(stack_shape + stored_scales_shape(layer_format), stored_scales_dtype(layer_format)),
            )
            del weights[f"{name}.codes"], weights[f"{name}.scales"]
            if layer_format.rotated:
                expected = WeightInfo(stack_shape + layer_format.column_scales_shape, torch.bfloat16)
                self._require(f"{name}.column_scales", expected)
                del weights[f"{name}.column_scales"]
            if layer_format.permuted:
                self._require(f"{name}.column_order", WeightInfo((*stack_shape, matrix.inputs), torch.int32))
                del weights[f"{name}.column_order"]
            shape = tuple(model.get_parameter(matrix.parameter).shape)
            weights[matrix.parameter] = WeightInfo(shape, torch.float32, is_quantized=True)
        self.weights = weights

    def quantized_matrices(self, model: PreTrainedModel) -> dict[str, Matrix]:
        """What was written in floats stays so."""
        return self._matrices

    def _require(self, name: str, expected: WeightInfo) -> None:
        found, folder = self._stored.get(name), self.folder.name
        if found is None:
            raise ValueError(f"{folder} lacks {name}, which its config calls for")
        if found.shape != expected.shape:
            raise ValueError(f"{name} has shape {found.shape} in {folder}, but its config calls for {expected.shape}")
        if found.dtype != expected.dtype:
            raise ValueError(f"{name} is {found.dtype} in {folder}, which cannot be read as a weight")

    def read_codes(self, name: str, rows: Ranges, columns: range, out: PackedWeight) -> None:
        self._read_packed(name.removesuffix(".weight"), None, rows, columns, out)

    def read_expert_codes(self, name: str, expert: int, rows: Ranges, columns: range, out: PackedWeight) -> None:
        self._read_packed(name, expert, rows, columns, out)

    def read_column_scales(self, name: str) -> Tensor:
        return self._read_whole(name, "column_scales").view(torch.int16)

    def read_column_order(self, name: str) -> Tensor:
        return self._read_whole(name, "column_order")

    def _read_whole(self, name: str, member: str) -> Tensor:
        tensor = self._tensors[f"{name.removesuffix('.weight')}.{member}"]
        return tensor.copy_of(whole(tensor.shape))

    def _read_packed(self, layer: str, expert: int | None, rows: Ranges, columns: range, out: PackedWeight) -> None:
        first_block = columns.start // BLOCK
        first_group = columns.start // out.format.group_width
        self._read_channels(f"{layer}.codes", expert, rows, first_block, out.codes)
        scales = out.scales.view(stored_scales_dtype(out.format)).view(stored_scales_shape(out.format))
        self._read_channels(f"{layer}.scales", expert, rows, first_group, scales)

    def _read_channels(self, name: str, expert: int | None, rows: Ranges, first: int, out: Tensor) -> None:
        """Fills `out` with some channels of the stored codes or scales, from block or group number `first` on."""

        def read_panels(start: int, stop: int, panels: Tensor) -> None:
            box = [_panels(start, stop), [(first, first + out.shape[1])], *whole(out.shape[2:])]
            if expert is None:
                self.read_floats(name, box, panels)
            else:
                self.read_floats(name, [[(expert, expert + 1)], *box], panels[None])

        if len(rows) == 1 and rows[0][0] % PANEL == 0:
            read_panels(*rows[0], out)
            return
        # The channels move to other places within their panels.
        parts = []
        for start, stop in rows:
            panels = out.new_empty(total(_panels(start, stop)), *out.shape[1:])
            read_panels(start, stop, panels)
            skipped = start % PANEL
            parts.append(to_rows(panels, skipped + stop - start)[skipped:])
        out.copy_(to_panels(torch.cat(parts)))


def _panels(start: int, stop: int) -> Ranges:
    """The panels that hold the channels from `start` to `stop`."""
    return [(start // PANEL, count_panels(stop))]


SOURCE = QuantizedFolderSource
