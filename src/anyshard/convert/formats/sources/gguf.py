"""The weights in a GGUF file, which may be quantized or floats."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack

from transformers import PreTrainedModel

from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.foreign.channels import Stored
from anyshard.convert.formats.gguf.block_types import BLOCK_TYPES
from anyshard.convert.formats.gguf.gguf_model import GgufModel
from anyshard.convert.formats.gguf.names import arrange
from anyshard.convert.formats.gguf.rope import ROPE_TENSORS
from anyshard.convert.formats.gguf.tensor_reader import TensorReader
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.convert.formats.sources.foreign import ForeignSource
from anyshard.quant import QuantFormat


class GgufSource(ForeignSource):
    folder: GgufModel

    @classmethod
    def recognizes(cls, folder: ModelFolder) -> bool:
        return isinstance(folder, GgufModel)

    def quant_format(self) -> QuantFormat | None:
        """That of most of its bytes."""
        sizes = Counter[QuantFormat]()
        for tensor in self.folder.header.tensors.values():
            if tensor.type in BLOCK_TYPES:
                sizes[BLOCK_TYPES[tensor.type].format] += tensor.nbytes
        return max(sizes, key=sizes.__getitem__, default=None)

    def expected_formats(self, model: PreTrainedModel) -> dict[str, QuantFormat]:
        """The file is at hand already, as it holds the config."""
        with ExitStack() as open_files:
            self.open(model, open_files)
        return {name: self.format_of(name) for name in self.quantized_matrices(model)}

    def _open_tensors(self, model: PreTrainedModel, open_files: ExitStack) -> Stored:
        tensors = self.folder.header.tensors
        self._reader = TensorReader(tensors, open_files)
        return {name: self._reader[name] for name in tensors if name not in ROPE_TENSORS}

    def _arrange(self, model: PreTrainedModel, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        try:
            return arrange(model, self.folder.architecture, stored)
        except ValueError as error:
            raise ValueError(f"{self.folder.name} cannot be loaded: {error}") from None

    def identity(self) -> str:
        return self._reader.identity()


SOURCE = GgufSource
