"""What each method of quantizing a transformers folder provides."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from anyshard.convert.formats.foreign.matrix import ForeignMatrix
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.layout import Shape, whole
from anyshard.quant import QuantFormat

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
INTEGERS = (torch.int32, torch.int64)
_Loaded = TypeVar("_Loaded")


class StoredTensors:
    """A checkpoint's tensors. A method takes out those that make up its quantized weights."""

    def __init__(self, tensors: Mapping[str, LazyTensor]) -> None:
        self.left = dict(tensors)
        self._last_loaded: dict[Callable[[], Any], Any] = {}
        self._lock = threading.Lock()

    def layers_with(self, suffix: str) -> list[str]:
        return [name.removesuffix(suffix) for name in self.left if name.endswith(suffix)]

    def take(
        self, name: str, dtypes: Collection[torch.dtype], shape: tuple[int | None, ...] | None = None
    ) -> LazyTensor:
        """None stands for any size but 0."""
        if name not in self.left:
            raise ValueError(f"{name} is missing")
        tensor = self.left.pop(name)
        if tensor.dtype not in dtypes:
            raise ValueError(f"{name} is {tensor.dtype}, and not {' or '.join(map(str, dtypes))}")
        if shape is not None and not _fits(tensor.shape, shape):
            expected = ", ".join("any" if size is None else str(size) for size in shape)
            raise ValueError(f"{name} has shape {tuple(tensor.shape)}, and should have ({expected})")
        return tensor

    def loaded(self, load: Callable[[], _Loaded]) -> _Loaded:
        """What `load` gives. The last result is kept, so that a layer's slabs share one reading of its tensors."""
        with self._lock:
            if load not in self._last_loaded:
                self._last_loaded.clear()
                self._last_loaded[load] = load()
            return self._last_loaded[load]


class Method(ABC):
    """Made from a config's `quantization_config`. It raises ValueError for a variant that it cannot read."""

    @abstractmethod
    def __init__(self, settings: Mapping[str, Any]) -> None: ...

    @abstractmethod
    def usual_format(self) -> QuantFormat:
        """The one that the settings lead one to expect."""

    def is_expected_to_cover(self, is_stack: bool) -> bool:
        """Whether such a matrix of a decoder layer is likely to be quantized."""
        return True

    @abstractmethod
    def take_matrices(self, tensors: StoredTensors) -> dict[str, ForeignMatrix]:
        """The quantized weights, under the names that they would have in floats."""


def _fits(found: Shape, expected: tuple[int | None, ...]) -> bool:
    return len(found) == len(expected) and all(size > 0 and due in (None, size) for size, due in zip(found, expected))


def read_all(tensor: LazyTensor) -> Tensor:
    return tensor.copy_of(whole(tensor.shape))


def read_rows(tensor: LazyTensor, rows: range) -> Tensor:
    return tensor.copy_of([[(rows.start, rows.stop)], *whole(tensor.shape[1:])])


def bytes_of(*tensors: LazyTensor | None) -> int:
    return sum(each.shape.numel() * each.dtype.itemsize for each in tensors if each is not None)


def group_size_of(stated: object) -> int | None:
    """None for one group in each channel, which configs write as -1."""
    if stated in (None, -1):
        return None
    if type(stated) is not int or not 0 < stated <= sys.maxsize:
        raise ValueError(f"its group size is {stated!r}")
    return stated


def count_groups(columns: int, group_size: int | None) -> int:
    return -(-columns // (group_size or columns))
