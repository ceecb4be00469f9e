"""A transformers folder whose config says that another tool quantized it."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from transformers import PreTrainedModel

from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.foreign.awq import Awq
from anyshard.convert.formats.foreign.channels import Stored
from anyshard.convert.formats.foreign.compressed_tensors import CompressedTensors
from anyshard.convert.formats.foreign.fp8 import Fp8
from anyshard.convert.formats.foreign.gptq import Gptq
from anyshard.convert.formats.foreign.matrix import ForeignMatrix
from anyshard.convert.formats.foreign.method import Method, StoredTensors
from anyshard.convert.formats.foreign.mxfp4 import Mxfp4
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.convert.formats.sources.foreign import FLOAT_LAYER_FORMAT, ForeignSource
from anyshard.convert.formats.sources.safetensors import SafetensorsSource
from anyshard.models.matrices import all_matrices, matrices_to_quantize, output_layers
from anyshard.quant import QuantFormat
from anyshard.store.file_header import CheckpointError

_METHODS: dict[str, type[Method]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}


class ForeignFolderSource(ForeignSource):
    def __init__(self, folder: ModelFolder) -> None:
        super().__init__(folder)
        self.safetensors = SafetensorsSource(folder)
        with self._naming_the_model():
            settings = folder.quantization_config or {}
            if (name := str(settings.get("quant_method")).lower()) not in _METHODS:
                raise ValueError(
                    f"it was quantized by another tool, with the method {name!r}, and anyshard reads only "
                    f"{', '.join(_METHODS)}. Load the float model, and pass bits"
                )
            if extras := [key for key in ("rotation", "adapter") if settings.get(key)]:  # of GPTQModel, for any method
                raise ValueError(f"its weights need the {extras[0]} in its config, which anyshard does not apply")
            self._method = _METHODS[name](settings)

    @classmethod
    def recognizes(cls, folder: ModelFolder) -> bool:
        return bool(folder.quantization_config)

    def quant_format(self) -> QuantFormat:
        return self._method.usual_format()

    def expected_formats(self, model: PreTrainedModel) -> dict[str, QuantFormat]:
        matrices = matrices_to_quantize(model)
        covered = {name for name, each in matrices.items() if self._method.is_expected_to_cover(bool(each.experts))}
        covered -= set(output_layers(model, matrices))
        return {name: self.quant_format() if name in covered else FLOAT_LAYER_FORMAT for name in matrices}

    def stored_tensors(self, open_files: ExitStack) -> Stored:
        """Each quantized weight's several tensors count as one."""
        tensors = StoredTensors(self.safetensors.open_files(open_files))
        with self._naming_the_model():
            matrices = self._method.take_matrices(tensors)
            if not matrices:
                raise ValueError("its config has a quantization_config, but none of its weights is stored in that way")
        return tensors.left | matrices

    def _open_tensors(self, model: PreTrainedModel, open_files: ExitStack) -> Stored:
        stored = dict(self.stored_tensors(open_files))
        # The tools store GPT-2's transposed layers as they do any other.
        for matrix in all_matrices(model).values():
            for name in (matrix.parameter, matrix.parameter.removeprefix(f"{model.base_model_prefix}.")):
                if matrix.is_transposed and isinstance(found := stored.get(name), ForeignMatrix):
                    stored[name] = replace(found, is_transposed=True)
        return stored

    def _arrange(self, model: PreTrainedModel, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        return self.safetensors.arrange(model, stored)

    def identity(self) -> str:
        return f"{self.safetensors.identity()} {self.folder.quantization_config}"

    @contextmanager
    def _naming_the_model(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except ValueError as error:
            raise ValueError(f"{self.folder.name} cannot be loaded: {error}") from None
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"the quantization_config of {self.folder.name} is not valid: {error!r}") from error


SOURCE = ForeignFolderSource
