"""Made-up weights in a model's format, on which a rank's speed can be measured before it has read any real ones."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from anyshard.planning.workload import Workload
from anyshard.quant import PANEL, PackedWeight, multiply

_MOST_HOST_BYTES = 1 << 29  # which is more than a CPU's caches hold
_MOST_MATRIX_BYTES = 1 << 24
_INPUTS = 2048


class Product(NamedTuple):
    run: Callable[[], None]  # it takes another matrix each time, so that it reads memory and not a cache
    nbytes: int
    multiply_adds: int


class TrialWeights:
    def __init__(self, workload: Workload, ranks_on_host: int, free_memory: int) -> None:
        self._dtype = workload.dtype
        self._format = workload.quant_format and replace(workload.quant_format, rotated=False, permuted=False)
        self._panel_bytes = PANEL * _INPUTS * self._dtype.itemsize
        if self._format:
            self._panel_bytes = self._format.sized(PANEL, _INPUTS).nbytes
        model_bytes = workload.layers * workload.layer.bytes_read(1)
        own_bytes = max(1, min(_MOST_HOST_BYTES, model_bytes, free_memory / 2) / ranks_on_host)
        self._panels = math.ceil(min(own_bytes, _MOST_MATRIX_BYTES) / self._panel_bytes)
        self._matrices = [self._new_matrix() for _ in range(math.ceil(own_bytes / _MOST_MATRIX_BYTES))]

    def _new_matrix(self) -> PackedWeight | Tensor:
        if self._format is None:
            return torch.ones(self._panels * PANEL, _INPUTS, dtype=self._dtype, device="cpu")
        matrix = PackedWeight.empty(self._format.sized(self._panels * PANEL, _INPUTS))
        for tensor in matrix.tensors:
            tensor.zero_()  # or the system would give it no memory of its own
        return matrix

    def product(self, rows: int, most_bytes: float = _MOST_MATRIX_BYTES) -> Product:
        panels = max(1, min(self._panels, int(most_bytes / self._panel_bytes)))
        x = torch.ones(rows, _INPUTS, dtype=self._dtype, device="cpu")
        products = itertools.cycle([_product_with_start_of(matrix, panels, x) for matrix in self._matrices])

        def run() -> None:
            next(products)()

        return Product(run, panels * self._panel_bytes, rows * panels * PANEL * _INPUTS)


def _product_with_start_of(matrix: PackedWeight | Tensor, panels: int, x: Tensor) -> Callable[[], Tensor]:
    if isinstance(matrix, Tensor):
        return partial(functional.linear, x, matrix[: panels * PANEL])
    start = PackedWeight(
        matrix.format.sized(panels * PANEL, _INPUTS), matrix.codes[:panels], matrix.scales[:panels], None
    )
    return partial(multiply, x, start, None)
