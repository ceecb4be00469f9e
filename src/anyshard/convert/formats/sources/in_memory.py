"""Weights that are in memory already."""

from collections.abc import Mapping

from torch import Tensor

from anyshard.convert.formats.sources.weight_source import WeightInfo, WeightSource
from anyshard.layout import Box
from anyshard.tensor import take_box


class MemorySource(WeightSource):
    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self._tensors = tensors
        self.weights = {name: WeightInfo(tuple(tensor.shape), tensor.dtype) for name, tensor in tensors.items()}

    def read_floats(self, name: str, box: Box, out: Tensor) -> None:
        out.copy_(take_box(self._tensors[name].detach(), box))
