"""Chooses every matrix's column scales from one short pass of the float model.

The result is the same to the bit on any number of threads: torch runs each op on one thread, and the work is
shared out in pieces whose sizes are fixed.
"""

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import Executor

import torch
from torch import Tensor
from torch.nn import functional

from anyshard._buffers import fingerprint
from anyshard._progress import Checklist, Progress
from anyshard.convert.calibration.statistics import InputStatistics
from anyshard.convert.calibration.streaming import StreamedModel
from anyshard.convert.formats.reader import Recipe
from anyshard.convert.threads import one_thread_each
from anyshard.models.language_model import window_length
from anyshard.quant import (
    QuantFormat,
    choose_column_scales,
    column_scales_in,
    column_squares,
    is_better_unrotated,
    sample_rows,
    shared_column_scales,
)
from anyshard.spec.widths import Widths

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
        self._weight_squares: dict[str, Tensor] = {}  # of the matrices that are no stacks, and that the text reaches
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
        matrix, scales, was_reached = self._streamed.matrices[name], [], input_squares is not None
        if input_squares is None:  # as for cross-attention, which text alone never reaches
            input_squares = torch.ones(matrix.experts or 1, matrix.inputs)
        for expert, inputs in zip(matrix.expert_indices, input_squares):
            sums = torch.zeros(matrix.inputs, dtype=torch.float64)
            for slab in self._streamed.slabs(name, expert):
                sums = sum(pool.map(column_squares, slab.split(_PIECE_ROWS)), start=sums)
            if not sums.isfinite().all():
                raise ValueError(f"{name}: cannot quantize a weight that holds NaN or infinity, or is too large")
            scales.append(choose_column_scales(inputs, sums / max(1, matrix.outputs)))
            if was_reached and expert is None and matrix.size:
                self._weight_squares[name] = sums / matrix.outputs
        self._input_squares[name], self.column_scales[name] = input_squares[0], torch.stack(scales)

    def recipes(self, formats: Mapping[str, QuantFormat], widths: Widths) -> dict[str, Recipe]:
        with one_thread_each():
            scales = self.column_scales | self._shared_scales([name for name, each in formats.items() if each.is_wide])
            return {
                name: self._recipe(name, each, widths.unrotated(each), scales[name]) for name, each in formats.items()
            }

    def _shared_scales(self, names: list[str]) -> dict[str, Tensor]:
        """For matrices that read one input, as is plain from its squares."""
        readers: defaultdict[int, dict[str, Tensor]] = defaultdict(dict)
        for name in filter(self._weight_squares.__contains__, names):
            readers[fingerprint([self._input_squares[name]])][name] = self._weight_squares[name]
        return {
            name: scales[None]
            for group in readers.values()
            for name, scales in shared_column_scales(self._input_squares[next(iter(group))], group).items()
        }

    def _recipe(self, name: str, quant_format: QuantFormat, unrotated: QuantFormat, scales: Tensor) -> Recipe:
        matrix = self._streamed.matrices[name]
        scales = column_scales_in(quant_format.sized(0, matrix.inputs), scales)
        rows = self._streamed.rows(name, matrix.expert_indices[0], sample_rows(matrix.outputs))
        if not matrix.size or is_better_unrotated(rows, quant_format, unrotated, scales[0], self._input_squares[name]):
            return Recipe(unrotated)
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
