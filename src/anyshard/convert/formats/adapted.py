"""Reads a model's weights with an adapter merged into them."""

import threading

import torch
from torch import Tensor
from transformers import PreTrainedModel

from anyshard._extras import require_extra
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.json_files import blaming, without_marks
from anyshard.convert.formats.reader import Recipe, WeightReader
from anyshard.convert.formats.sources import FolderSource, WeightInfo
from anyshard.layout import Box
from anyshard.models.matrices import Matrix
from anyshard.models.skeleton import tied_names, untie
from anyshard.quant import QuantFormat, QuantizedStack, linear_from_packed, merged_format
from anyshard.tensor import take_box

_WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")


class AdaptedReader(WeightReader):
    """A weight that the adapter changes reads as floats, however it is stored. One whole layer is held at a time."""

    def __init__(self, model: PreTrainedModel, source: FolderSource, base: WeightReader, folder: ModelFolder) -> None:
        super().__init__(source, base.names)
        require_extra("train", "an adapter", "peft")
        from anyshard.convert.formats.peft_adapter import Adapter

        config_path = folder.find("adapter_config.json")
        if config_path is None or not any(map(folder.find, _WEIGHT_FILES)):
            raise FileNotFoundError(f"{folder.name} is no adapter: it needs adapter_config.json and {_WEIGHT_FILES[0]}")
        self._description = f"the adapter {folder.name}"
        with blaming(self._description), without_marks(config_path.parent) as readable:
            self._adapter = Adapter(readable, model)
        self.adapter_digest = self._adapter.digest
        self._base, self._base_source = base, source
        matrices = source.quantized_matrices(model) if source.quant_format() else {}
        self._matrices = {matrix.parameter: (name, matrix) for name, matrix in matrices.items()}
        self._lock = threading.Lock()
        self._merged: dict[str, Tensor] = {}
        self._untied: set[str] = set()
        self._untie_changed_weights(model)

    def _untie_changed_weights(self, model: PreTrainedModel) -> None:
        """An adapter on the output layer leaves the embedding as it was."""
        for names in tied_names(model):
            if any(name in self._adapter for name in names):
                self._untied.update(names)
                for name in names[1:]:
                    untie(model, name)

    def _is_changed(self, name: str) -> bool:
        return name in self._adapter or name in self._untied

    def info(self, name: str) -> WeightInfo:
        stored = super().info(name)
        return WeightInfo(stored.shape, torch.float32) if self._is_changed(name) else stored

    def stored_recipe(self, matrix: Matrix, quant_format: QuantFormat) -> Recipe:
        recipe = super().stored_recipe(matrix, quant_format)
        return (
            Recipe(merged_format(quant_format), recipe.column_scales) if self._is_changed(matrix.parameter) else recipe
        )

    def _read_into(self, name: str, box: Box, out: Tensor) -> None:
        if not self._is_changed(name):
            super()._read_into(name, box, out)
            return
        with self._lock:
            if name not in self._merged:
                self._merged = {}  # so that two layers are never held
                self._merged = self._merge(name)
            values = self._merged[name]
        out.copy_(take_box(values, box))

    def _merge(self, name: str) -> dict[str, Tensor]:
        if name not in self._adapter:
            return {name: self._unadapted(name)}
        with blaming(self._description):
            return self._adapter.merged(name, self._unadapted)

    def _unadapted(self, name: str) -> Tensor:
        if not self._base.info(name).is_quantized:
            return self._base.floats(name, torch.float32)
        twins = (each for parameter, each in self._matrices.items() if self.names[parameter] == self.names[name])
        layer, matrix = self._matrices.get(name) or next(twins)
        packed = self._base.packed(matrix, self._base.stored_recipe(matrix, self._base_source.format_of(layer)))
        values = (linear_from_packed(packed) if matrix.experts is None else QuantizedStack(packed)).dequantize()
        return values.mT.contiguous() if matrix.is_transposed else values
