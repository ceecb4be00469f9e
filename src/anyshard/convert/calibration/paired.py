"""Quantizes a model's matrices in the order of its forward pass, each with error feedback.

The batch goes through the model twice over. Its first half meets the float weights, and its second half the
quantized ones. So each matrix sees the inputs that it will have once the model is quantized, beside those of the
float model, and can make up for some of the error that the matrices before it have made.
"""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any, cast

import torch
from torch import Tensor, nn

from anyshard._buffers import allocate, fingerprint, release_freed_memory
from anyshard._progress import Checklist, Progress
from anyshard.convert.calibration.streaming import StreamedModel
from anyshard.convert.calibration.workspace import Workspace
from anyshard.convert.formats.reader import Recipe
from anyshard.models.experts import experts_spec
from anyshard.models.matrices import first_users
from anyshard.models.survey import parent_of
from anyshard.quant import (
    PANEL,
    ErrorFeedback,
    InputMoments,
    PackedWeight,
    column_scales_in,
    column_squares,
    linear_from_packed,
)

_LEAST_ROWS = 32  # with fewer, a matrix keeps its default recipe
_SLAB_VALUES = 1 << 24  # of the weights that are quantized at a time, and of their outputs


def calibrate(
    streamed: StreamedModel, recipes: Mapping[str, Recipe], ids: Tensor, workspace: Workspace, progress: Progress
) -> None:
    """Stores in `workspace` each matrix that the text reaches. One that is there already is only applied."""
    run = _PairedRun(streamed, recipes, ids, workspace, progress)
    with ExitStack() as hooks:
        for module in streamed.model.modules():
            if (spec := experts_spec(module)) and not spec.takes_all_pairs:
                hooks.enter_context(module.register_forward_pre_hook(_route_halves_alike, with_kwargs=True))
        streamed.run_to_output_layer(torch.cat([ids, ids]), run.product, run.finish)


def _route_halves_alike(experts: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> Any:
    """Gives both halves the float model's choice of experts, so that each expert's rows come in two halves too."""

    def first_half_twice(routes: Tensor) -> Tensor:
        return torch.cat([routes[: len(routes) // 2]] * 2)

    kwargs = {key: first_half_twice(value) if key.startswith("top_k") else value for key, value in kwargs.items()}
    return (*args[:1], *map(first_half_twice, args[1:])), kwargs


class _PairedRun:
    def __init__(
        self,
        streamed: StreamedModel,
        recipes: Mapping[str, Recipe],
        ids: Tensor,
        workspace: Workspace,
        progress: Progress,
    ) -> None:
        self._streamed, self._recipes, self._workspace = streamed, recipes, workspace
        self._batch, self._tokens = 2 * len(ids), ids.shape[1]
        skeleton, matrices = streamed.skeleton, streamed.matrices
        # Feedback fits a weight to one layer's inputs, and makes it worse for another's. An embedding loses little.
        users = first_users(skeleton, matrices)
        counts = Counter(users.values())
        self._tied = {name for name, first in users.items() if counts[first] > 1}
        costs = {name: each.size for name, each in matrices.items() if name not in self._tied}
        self._column_scales: dict[int, Tensor] = {}  # by their default ones, which matrices with one input may share
        self._last_moments: dict[int, InputMoments] = {}
        self._checklist = Checklist(progress, "calibrating", costs)

    def product(self, name: str, expert: int | None, x: Tensor) -> Tensor:
        rows = x.reshape(-1, x.shape[-1])
        if self._is_paired(name, expert, x):
            originals, inputs = rows.chunk(2)
            layer = linear_from_packed(self._packed(name, expert, inputs, originals))
            output = allocate((len(rows), self._streamed.matrices[name].outputs), rows.dtype)
            expected, found = output.chunk(2)
            self._streamed.multiply_into(name, expert, originals, expected)
            found.copy_(layer(inputs))
        else:
            self._packed(name, expert, rows, None)
            output = self._streamed.multiply(name, expert, rows)
        self._checklist.tick(name)
        return output.unflatten(0, x.shape[:-1]) if x.ndim > 1 else output[0]

    def finish(self, name: str, x: Tensor) -> None:
        rows = x.reshape(-1, x.shape[-1])
        if name not in self._tied:
            self._packed(name, None, rows.chunk(2)[1] if self._is_paired(name, None, x) else rows, None)
        self._checklist.tick(name)

    def _is_paired(self, name: str, expert: int | None, x: Tensor) -> bool:
        """Whether the input's rows are those of the two halves, in that order."""
        if expert is not None:
            spec = experts_spec(self._streamed.model.get_submodule(parent_of(name)))
            return spec is not None and not spec.takes_all_pairs
        return x.shape[:2] == (self._batch, self._tokens) or x.shape[:-1] == (self._batch * self._tokens,)

    def _packed(self, name: str, expert: int | None, inputs: Tensor, originals: Tensor | None) -> PackedWeight:
        """The quantized weight. `originals` has the float model's inputs, where they are known."""
        recipe, packed = self._recipes[name], self._workspace.load_weight(name, expert)
        if packed is None:
            if name in self._tied or not recipe.format.rotated or len(inputs) < _LEAST_ROWS:
                return self._streamed.packed(name, expert, recipe)
            release_freed_memory()  # the model's activations and the feedback's slabs seldom reuse each other's
            packed = self._quantize(name, expert, inputs, originals)
            self._workspace.save_weight(name, expert, packed)
            release_freed_memory()
        if expert is None and packed.column_scales is not None:
            self._column_scales[self._default_scales(name)] = packed.column_scales
        return packed

    def _default_scales(self, name: str) -> int:
        return fingerprint([cast(Tensor, self._recipes[name].column_scales)])

    def _moments(self, inputs: Tensor, originals: Tensor | None, channels: int) -> InputMoments:
        """Matrices that read one input come one after another, and share its moments."""
        key = fingerprint([inputs] if originals is None else [inputs, originals])
        if key not in self._last_moments:
            self._last_moments.clear()
            self._last_moments[key] = InputMoments(inputs, originals, channels)
        return self._last_moments[key]

    def _quantize(self, name: str, expert: int | None, inputs: Tensor, originals: Tensor | None) -> PackedWeight:
        matrix, settings = self._streamed.matrices[name], self._recipes[name].format
        moments = self._moments(inputs, originals, matrix.outputs)
        if not moments.mean_squares.isfinite().all():
            raise ValueError(f"the input of {name} holds NaN or infinity on the calibration text")
        quant_format = settings.sized(matrix.outputs, matrix.inputs)
        column_scales = self._column_scales.get(self._default_scales(name)) if expert is None else None
        if column_scales is None:
            sums = torch.stack([*map(column_squares, self._streamed.slabs(name, expert))]).sum(0)
            column_scales = column_scales_in(quant_format, moments.column_scales(sums / matrix.outputs))
        feedback, parts = ErrorFeedback(moments, column_scales, settings), []
        step = PANEL * max(1, _SLAB_VALUES // (PANEL * max(inputs.shape)))
        for start in range(0, matrix.outputs, step):
            weight = self._streamed.rows(name, expert, range(start, min(start + step, matrix.outputs))).float()
            parts.append(feedback.encode(weight))
        codes, scales = torch.cat([each.codes for each in parts]), torch.cat([each.scales for each in parts])
        return PackedWeight(quant_format, codes, scales, column_scales)
