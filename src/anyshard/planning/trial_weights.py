"""Made-up weights in a model's format, on which a rank's speed can be measured before it has read any real ones."""

import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from anyshard._kernels import serial_kernels
from anyshard.planning.workload import FloatFormat, Workload
from anyshard.spec.quant_format import PANEL, native_format

_MOST_HOST_BYTES = 1 << 29  # which is more than a CPU's caches hold
_MOST_MATRIX_BYTES = 1 << 24
_INPUTS = 2048


class Product(NamedTuple):
    run: Callable[[], object]  # it takes another matrix each time, so that it reads memory and not a cache
    nbytes: int
    multiply_adds: int


class TrialWeights:
    def __init__(self, workload: Workload, ranks_on_host: int, free_memory: int, threads: int) -> None:
        self._format, self._kernels = workload.weight_format, serial_kernels().with_threads(threads)
        if isinstance(self._format, FloatFormat):
            self._panel_bytes = PANEL * _INPUTS * self._format.itemsize
        else:
            panel = self._format.sized(PANEL, _INPUTS)
            self._panel_bytes = 4 * math.prod(panel.codes_shape) + 2 * math.prod(panel.scales_shape)
        model_bytes = workload.layers * workload.layer.bytes_read(1)
        own_bytes = max(1, min(_MOST_HOST_BYTES, model_bytes, free_memory / 2) / ranks_on_host)
        self._panels = math.ceil(min(own_bytes, _MOST_MATRIX_BYTES) / self._panel_bytes)
        # The system would give `np.zeros` no memory of its own.
        self._matrices = np.full((math.ceil(own_bytes / _MOST_MATRIX_BYTES), self._panels * self._panel_bytes), 0, "u1")

    def product(self, rows: int, most_bytes: float = _MOST_MATRIX_BYTES) -> Product:
        panels = max(1, min(self._panels, int(most_bytes / self._panel_bytes)))
        nbytes = panels * self._panel_bytes
        products = itertools.cycle([self._product(each[:nbytes], rows, panels) for each in self._matrices])
        return Product(lambda: next(products)(), nbytes, rows * panels * PANEL * _INPUTS)

    def _product(self, memory: np.ndarray, rows: int, panels: int) -> Callable[[], object]:
        if isinstance(self._format, FloatFormat):
            return self._format.product(memory, (rows, _INPUTS))
        sized = self._format.sized(panels * PANEL, _INPUTS)
        codes, scales = np.split(memory, [4 * math.prod(sized.codes_shape)])
        x, out = np.ones((rows, _INPUTS), np.float32), np.empty((rows, sized.n), np.float32)
        return partial(self._kernels.multiply, native_format(sized), x, codes.view("i4"), scales.view("i2"), None, out)
