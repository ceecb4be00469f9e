"""What a source of weights provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import ExitStack
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from transformers import PreTrainedModel

from anyshard.convert.formats.folder import ModelFolder
from anyshard.layout import Box, Ranges, Shape
from anyshard.models.matrices import Matrix, all_matrices, matrices_to_quantize
from anyshard.quant import PackedWeight, QuantFormat
from anyshard.spec.widths import Widths, bits_by_pattern


class WeightInfo(NamedTuple):
    """A stored tensor. The shape is the one that it has in the model."""

    shape: Shape
    dtype: torch.dtype
    is_quantized: bool = False  # then it is read as codes, and `dtype` is that of the values that they stand for


class WeightSource(Protocol):
    """Gives any rows and columns of a stored weight, as floats or as codes.

    The caller checks names and shapes against the model, follows ties, converts dtypes, quantizes, and asks for a
    slab at a time. `Ranges` are lists of (start, stop), and a `Box` has those for each dim.
    """

    # By the model's names for them. The base model's prefix may be left out, and so may all but one name of a tie.
    weights: Mapping[str, WeightInfo]
    # Whether reading codes takes many small ops. Several threads then each ask it for a slab, since dividing each
    # op is several times slower wherever another program keeps a core busy.
    converts_codes: bool = False

    @abstractmethod
    def read_floats(self, name: str, box: Box, out: Tensor) -> None:
        """Fills `out`, a CPU tensor of the stored dtype, with the elements in `box`, of which there may be none.

        `anyshard.tensor.take_box` picks those out of a whole tensor.
        """

    def read_codes(self, name: str, rows: Ranges, columns: range, out: PackedWeight) -> None:
        """Fills `out` with some output channels and whole groups of input columns of a quantized weight.

        From plain codes, that is `out.copy_(anyshard.quant.pack(...))`. A weight's last group may be short. Rows are
        output channels even where the model's own weight is transposed, as GPT-2's is.
        """
        raise TypeError(f"{type(self).__name__} holds no quantized weights")

    def read_expert_codes(self, name: str, expert: int, rows: Ranges, columns: range, out: PackedWeight) -> None:
        """The same for one expert of a quantized stack."""
        raise TypeError(f"{type(self).__name__} holds no quantized experts")

    def read_column_scales(self, name: str) -> Tensor:
        """All those of a weight or a stack whose format is rotated, as a `PackedWeight` has them."""
        raise TypeError(f"{type(self).__name__} holds no rotated weights")

    def read_column_order(self, name: str) -> Tensor:
        """The same for one whose format is permuted. Its codes are read in that order."""
        raise TypeError(f"{type(self).__name__} holds no permuted weights")


class FolderSource(WeightSource, ABC):
    """A source that reads a model's folder. Until it is opened, it touches no weight."""

    def __init__(self, folder: ModelFolder) -> None:
        self.folder = folder

    @classmethod
    @abstractmethod
    def recognizes(cls, folder: ModelFolder) -> bool:
        """Whether this source should read the folder. It then does so even if safetensors files are there too.

        `folder.find` gives a file's path. On the hub it downloads the file, so look for a small one if you can.
        """

    @abstractmethod
    def open(self, model: PreTrainedModel, open_files: ExitStack) -> None:
        """Sets `weights`. `model` is the skeleton, and `open_files` closes once all is read."""

    def quant_format(self) -> QuantFormat | None:
        """The unsized format of the quantized weights, if the source has any. It is asked for before `open`.

        Linear layers that such a source holds in floats are quantized too, with a warning.
        """
        return None

    def format_of(self, matrix: str) -> QuantFormat:
        """The unsized format of one matrix of an open quantized source, for those whose layers differ."""
        quant_format = self.quant_format()
        assert quant_format is not None
        return quant_format

    def expected_formats(self, model: PreTrainedModel) -> dict[str, QuantFormat]:
        """Those of a quantized source's matrices, as far as they can be told without fetching any weights."""
        return {name: self.format_of(name) for name in matrices_to_quantize(model)}

    def widening(self) -> str | None:
        """A warning, if its weights take much more memory than they do in its files. It is asked for after `open`."""
        return None

    def quantized_matrices(self, model: PreTrainedModel) -> dict[str, Matrix]:
        """The weights to load quantized, if any are. It is asked for after `open`."""
        stored = {name for name, info in self.weights.items() if info.is_quantized}
        matrices = {name: each for name, each in all_matrices(model).items() if each.parameter in stored}
        return matrices_to_quantize(model) | matrices

    def identity(self) -> str | None:
        """Text that two open sources share only if they hold the same weights. Without it, ranks hash them all."""
        return None

    def check_widths(self, widths: Widths, model: PreTrainedModel) -> None:
        """Raises unless the source can give what is asked. A quantized one has only what it stores."""
        stored, name = self.quant_format(), self.folder.name
        if stored is None:
            if widths.layer_bits and not widths.quantizes:
                raise ValueError("widths by layer need bits for the other layers")
            if widths.method and not widths.quantizes:
                raise ValueError(f"{name} is a float model, so the method {widths.method!r} needs bits or a size")
            return
        if not widths.accepts(stored):
            kind = " ".join(filter(None, [f"{stored.bits}-bit", stored.scheme]))
            raise ValueError(
                f"{name} mostly holds {kind} weights in groups of {stored.group_size} once it is loaded, "
                "and keeps its widths: ask for no others, or start from the float model"
            )
        formats = self.expected_formats(model) if widths.layer_bits else {}
        for matrix, bits in bits_by_pattern(formats, widths.layer_bits).items():
            if bits != formats[matrix].bits:
                raise ValueError(f"{name} holds {matrix} at {formats[matrix].bits} bits, and not at {bits}")
