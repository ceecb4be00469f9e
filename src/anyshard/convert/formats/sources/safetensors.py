"""Float weights in safetensors files, as transformers writes them."""

from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from torch import Tensor
from transformers import PreTrainedModel

from anyshard.checkpoint.readers import FileReader
from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.json_files import read_json
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.convert.formats.multimodal import text_weights
from anyshard.convert.formats.renaming import convert_weights
from anyshard.convert.formats.sources.weight_source import FolderSource, WeightInfo
from anyshard.layout import Box
from anyshard.store.file_header import parsing

SINGLE_FILE, INDEX_FILE = "model.safetensors", "model.safetensors.index.json"


class SafetensorsSource(FolderSource):
    """Reads every folder that no other source recognizes, so this file sets no `SOURCE`."""

    @classmethod
    def recognizes(cls, folder: ModelFolder) -> bool:
        return True

    def files(self) -> list[Path]:
        path = self._single_file_or_index()
        if path.suffix != ".json":
            return [path]
        index = read_json(path)
        with parsing(str(path), "content"):
            names = sorted({str(name) for name in index["weight_map"].values()})
        return self.folder.files.find_listed(names)

    def _single_file_or_index(self) -> Path:
        folder = self.folder
        if named := folder.raw_config.get("transformers_weights"):
            return folder.files.find_listed([str(named)])[0]
        path = folder.find(SINGLE_FILE) or folder.find(INDEX_FILE)
        if path is None:
            cause = ""
            if any(name.endswith((".bin", ".pt", ".pth")) and "model" in name for name in folder.files.list_files()):
                cause = ". Its weights are pickles, which can run code: load it in transformers, and save it again"
            raise FileNotFoundError(f"{folder.name} has no {SINGLE_FILE} and no {INDEX_FILE}{cause}")
        return path

    def open(self, model: PreTrainedModel, open_files: ExitStack) -> None:
        self._set_tensors(self.arrange(model, self.open_files(open_files)))

    def arrange(self, model: PreTrainedModel, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """The stored tensors as the model has them."""
        return convert_weights(model, text_weights(stored, model) if self.folder.is_multimodal else stored)

    def open_files(self, open_files: ExitStack) -> dict[str, LazyTensor]:
        """Returns the files' tensors, by their stored names."""
        self._files = {path.name: open_files.enter_context(FileReader(path)) for path in self.files()}
        return {
            name: LazyTensor(entry.shape, entry.dtype, partial(_read_stored, reader, name))
            for reader in self._files.values()
            for name, entry in reader.header.entries.items()
        }

    def _set_tensors(self, tensors: dict[str, LazyTensor]) -> None:
        self._tensors = tensors
        self.weights = {name: WeightInfo(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}

    def identity(self) -> str:
        return " ".join(reader.identity() for reader in self._files.values())

    def read_floats(self, name: str, box: Box, out: Tensor) -> None:
        self._tensors[name].read(box, out)


def _read_stored(reader: FileReader, name: str, box: Box, out: Tensor) -> None:
    reader.read(name, out, box)
