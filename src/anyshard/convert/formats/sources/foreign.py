"""What all sources of weights that another tool quantized share."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from functools import partial

from torch import Tensor
from transformers import PreTrainedModel

from anyshard._sizes import size_text
from anyshard.convert.formats.foreign.channels import Addresses, JoinedMatrix, Stored
from anyshard.convert.formats.foreign.matrix import ForeignMatrix
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.convert.formats.sources.weight_source import FolderSource, WeightInfo
from anyshard.layout import Box, Ranges
from anyshard.models.matrices import Matrix, free_tables, matrices_to_quantize
from anyshard.quant import BLOCK, PackedWeight, QuantFormat

# For the linear layers that the tool left in floats. The native decoder runs only quantized ones.
FLOAT_LAYER_FORMAT = QuantFormat.unsized(8, BLOCK)
# A type that takes this many times its size in the file has been widened.
_WIDENED = 1.15


class ForeignSource(FolderSource):
    converts_codes = True

    @abstractmethod
    def _open_tensors(self, model: PreTrainedModel, open_files: ExitStack) -> Stored:
        """The files' weights, by their stored names."""

    @abstractmethod
    def _arrange(self, model: PreTrainedModel, stored: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Those weights as the model has them."""

    def open(self, model: PreTrainedModel, open_files: ExitStack) -> None:
        stored, arrange = self._open_tensors(model, open_files), partial(self._arrange, model)
        floats = {name: each.as_floats() if isinstance(each, ForeignMatrix) else each for name, each in stored.items()}
        self._floats, addresses = arrange(floats), Addresses(stored, arrange)
        self._linears, self._tables = matrices_to_quantize(model), free_tables(model)
        self._matrices = {each.parameter: each for each in (self._linears | self._tables).values()}
        self._joined: dict[str, JoinedMatrix] = {}
        for name in self._matrices.keys() & self._floats.keys():
            if joined := addresses.joined(name, self._matrices[name]):
                self._joined[name] = joined
        # A layer with no weight of its own in the files is tied to one that has.
        by_parameter = {model.get_parameter(name): joined for name, joined in self._joined.items()}
        for name in self._matrices.keys() - self._floats.keys():
            if twin := by_parameter.get(model.get_parameter(name)):
                self._joined[name] = twin
        self.weights = {
            name: WeightInfo(tuple(each.shape), each.dtype, name in self._joined) for name, each in self._floats.items()
        }

    def quantized_matrices(self, model: PreTrainedModel) -> dict[str, Matrix]:
        used = {model.get_parameter(each.parameter) for each in self._linears.values()}
        tables = {name: each for name, each in self._tables.items() if each.parameter in self._joined}
        return self._linears | {
            name: each for name, each in tables.items() if model.get_parameter(each.parameter) not in used
        }

    def format_of(self, matrix: str) -> QuantFormat:
        joined = self._joined.get((self._linears.get(matrix) or self._tables[matrix]).parameter)
        return joined.format if joined else FLOAT_LAYER_FORMAT

    def widening(self) -> str | None:
        before, after = Counter[str](), Counter[str]()
        for joined in set(self._joined.values()):
            for part in joined.parts:
                before[part.kind] += part.nbytes
                after[part.kind] += joined.format.sized(part.rows, part.shape[-1]).nbytes
        kinds = sorted(kind for kind in before if after[kind] > _WIDENED * before[kind])
        if not kinds:
            return None
        return (
            f"the {' and '.join(kinds)} weights of {self.folder.name} are widened, so that its quantized weights "
            f"take {size_text(after.total())} in memory, and {size_text(before.total())} in its files"
        )

    def read_floats(self, name: str, box: Box, out: Tensor) -> None:
        self._floats[name].read(box, out)

    def read_codes(self, name: str, rows: Ranges, columns: range, out: PackedWeight) -> None:
        self.read_expert_codes(name, 0, rows, columns, out)

    def read_expert_codes(self, name: str, expert: int, rows: Ranges, columns: range, out: PackedWeight) -> None:
        packed = self._joined[name].read(expert, rows).packed(columns)
        out.codes.copy_(packed.codes)
        out.scales.copy_(packed.scales)

    def read_column_order(self, name: str) -> Tensor:
        matrix = self._matrices[name]
        return self._joined[name].column_orders().view(*matrix.stack_shape, matrix.inputs)
