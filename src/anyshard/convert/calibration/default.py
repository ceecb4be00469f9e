"""Chooses every matrix's column scales from one short pass of the float model.

The result is the same to the bit on any number of threads: torch runs each op on one thread, and the work is
shared out in pieces whose sizes are fixed.
"""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from anyshard._progress import Checklist, Progress
from anyshard.convert.calibration.statistics import InputStatistics
from anyshard.convert.calibration.streaming import StreamedModel
from anyshard.convert.formats.reader import Recipe
from anyshard.convert.threads import one_thread_each
from anyshard.models.language_model import window_length
from anyshard.quant import QuantFormat, choose_column_scales, column_squares, is_better_unrotated, sample_rows

_TOKENS = 256
_PIECE_ROWS = 128
_RUN_COST = 3  # the time of a matrix's product, over that of choosing its scales


class Measurements:
    """The sizes of each matrix's inputs and weights, from which its recipe follows at any width.

    `failure` is the error that stopped the model, if one did. The layers after it are scaled by their weights alone.
    """

    def __init__(self, streamed: StreamedModel, sample: Tensor, progress: Progress) -> None:
        self._streamed = streamed
        self._input_squares: dict[str, Tensor] = {}
        self.column_scales: dict[str, Tensor] = {}  # with one entry for each expert, or one in all
        ids = sample[None, : window_length(streamed.model.config, _TOKENS)]
        costs = {f"run {name}": _RUN_COST * each.size for name, each in streamed.matrices.items()}
        costs |= {f"scale {name}": each.size for name, each in streamed.matrices.items()}
        checklist = Checklist(progress, "measuring", costs)
        with one_thread_each() as pool:
            statistics, self.failure = _measure_inputs(streamed, ids, pool, checklist)
            for name in streamed.matrices:
                self._choose_scales(name, statistics.mean_squares(name), pool)
                checklist.tick(f"run {name}")  # in case it was not reached
                checklist.tick(f"scale {name}")

    def _choose_scales(self, name: str, input_squares: Tensor | None, pool: Executor) -> None:
        matrix, scales = self._streamed.matrices[name], []
        if input_squares is None:  # as for cross-attention, which text alone never reaches
            input_squares = torch.ones(matrix.experts or 1, matrix.inputs)
        for expert, inputs in zip(matrix.expert_indices, input_squares):
            sums = torch.zeros(matrix.inputs, dtype=torch.float64)
            for slab in self._streamed.slabs(name, expert):
                sums = sum(pool.map(column_squares, slab.split(_PIECE_ROWS)), start=sums)
            if not sums.isfinite().all():
                raise ValueError(f"{name}: cannot quantize a weight that holds NaN or infinity, or is too large")
            scales.append(choose_column_scales(inputs, sums / max(1, matrix.outputs)))
        self._input_squares[name], self.column_scales[name] = input_squares[0], torch.stack(scales)

    def recipes(self, formats: Mapping[str, QuantFormat]) -> dict[str, Recipe]:
        with one_thread_each():
            return {name: self._recipe(name, quant_format) for name, quant_format in formats.items()}

    def _recipe(self, name: str, quant_format: QuantFormat) -> Recipe:
        matrix, scales = self._streamed.matrices[name], self.column_scales[name]
        rows = self._streamed.rows(name, matrix.expert_indices[0], sample_rows(matrix.outputs))
        if not matrix.size or is_better_unrotated(rows, quant_format, scales[0], self._input_squares[name]):
            return Recipe(replace(quant_format, rotated=False))
        return Recipe(quant_format, scales[0] if matrix.experts is None else scales)


def _measure_inputs(
    streamed: StreamedModel, ids: Tensor, pool: Executor, checklist: Checklist
) -> tuple[InputStatistics, Exception | None]:
    """Also returns the error that stopped the model, if one did."""
    statistics = InputStatistics(streamed.skeleton, streamed.matrices)

    def product(name: str, expert: int | None, x: Tensor) -> Tensor:
        statistics.add(name, expert, x)
        x = x.contiguous()
        outputs: list[Tensor] = []
        for slab in streamed.slabs(name, expert):
            outputs += pool.map(lambda piece: functional.linear(x, piece.float()), slab.split(_PIECE_ROWS))
        checklist.tick(f"run {name}")
        return torch.cat(outputs, dim=-1)

    try:
        streamed.run_to_output_layer(ids, product, lambda name, x: statistics.add(name, None, x))
    except (MemoryError, OSError):
        raise
    except Exception as failure:  # a model that needs more than ids can still be quantized
        return statistics, failure
    return statistics, None
