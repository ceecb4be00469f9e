"""Quantizes a rotated weight with error feedback, so that its outputs on some inputs change least.

With the inputs' second moments factored as `U @ diag(costs) @ U.T`, where U is upper triangular with ones on its
diagonal, the outputs' squared error is a sum with one term for each column, which depends on the earlier columns'
errors alone. So the columns are rounded in order, each to the value that makes up for those before it.
"""

import torch
from torch import Tensor
from torch.nn import functional

from anyshard._kernels import kernel_set
from anyshard.quant.format import PackedWeight
from anyshard.quant.packing import to_panels
from anyshard.quant.rotation import as_floats, hadamard_by_product
from anyshard.spec.quant_format import BLOCK, PANEL, QuantFormat, native_format

# Damping is added to the moments' diagonal, as a part of each block's mean. With few rows for each column, the
# moments fit the sample far better than they would other inputs, and need more of it.
_LEAST_DAMPING = 0.01
_DAMPING_BY_COLUMNS = 2.0  # times the number of columns over that of rows
# How much of what is missing from the outputs to make up for. All of it would fit the sample's chance errors too.
_AIM = 0.5
# How many larger and smaller scales to try for a group of up to this width. A wider one costs more, and gets fewer.
_TRIALS, _TRIAL_WIDTH = 16, 64
_BAND = 512  # rows of the moments that are computed at a time


class ErrorFeedback:
    """What some inputs say about how a layer's errors can cancel."""

    def __init__(self, inputs: Tensor, column_scales: Tensor) -> None:
        """`inputs` are float32 rows."""
        self._inputs, self._column_scales = inputs, column_scales
        moments = self._rotate_inputs(self._rotate_inputs(_second_moments(inputs)).T)
        of_blocks = moments.diagonal().view(-1, BLOCK).mean(1).repeat_interleave(BLOCK)
        of_blocks += _LEAST_DAMPING * of_blocks.mean() + torch.finfo(torch.float32).tiny  # a block may be silent
        moments.diagonal().add_(of_blocks * (_LEAST_DAMPING + _DAMPING_BY_COLUMNS * inputs.shape[1] / len(inputs)))
        # Cholesky's factor is lower triangular, so U is that of the columns in reverse.
        moments = moments.flip(0, 1)
        factor = torch.linalg.cholesky(moments).flip(0, 1)
        self._costs = factor.diagonal().square()
        self._shares = factor.div_(factor.diagonal().clone())

    def _rotate_inputs(self, rows: Tensor) -> Tensor:
        return _rotate(rows, as_floats(self._column_scales))

    def encode(self, weight: Tensor, missing: Tensor | None, settings: QuantFormat) -> PackedWeight:
        """Quantizes some channels. `missing` is what their outputs on the inputs lack, if those inputs are off."""
        n, k = weight.shape
        out = PackedWeight.empty(settings.sized(n, k))._replace(column_scales=self._column_scales)
        weights = _rotate(weight, 1 / (BLOCK * as_floats(self._column_scales)))
        weights = functional.pad(weights, (0, 0, 0, -n % PANEL)).T.contiguous()
        targets = weights.clone()
        if missing is not None:  # the least-squares correction, as a shift of each column's term
            pull = self._rotate_inputs(missing.T @ self._inputs).T
            pull = torch.linalg.solve_triangular(self._shares, pull, upper=True, unitriangular=True)
            targets[:, :n] += _AIM * pull / self._costs[:, None]
        rounded, group_scales = self._round(weights, targets, out.format)
        out.scales.view(torch.float16).copy_(group_scales)
        stored_format = native_format(out.format.sized(n, len(rounded)))
        kernel_set().encode(stored_format, to_panels(rounded.T), group_scales, out.codes)
        out.check_values()
        return out

    def _round(self, weights: Tensor, targets: Tensor, quant_format: QuantFormat) -> tuple[Tensor, Tensor]:
        """Overwrites `targets`, of shape (columns, channels), with the rounded values. Returns it, and their scales."""
        width, errors = quant_format.group_blocks * BLOCK, torch.empty_like(weights)
        scales = []
        for start in range(0, len(weights), width):
            group = slice(start, start + width)
            own = torch.addmm(targets[group], self._shares[:start, group].T, errors[:start])
            rounded, scale = torch.empty(own.shape[1] // PANEL, len(own), PANEL), torch.empty(own.shape[1])
            kernel_set().feed_back(
                native_format(quant_format.sized(own.shape[1], len(own))),
                weights=to_panels(weights[group].T),
                targets=to_panels(own.T),
                shares=self._shares[group, group].contiguous(),
                costs=self._costs[group],
                trials=_TRIALS * _TRIAL_WIDTH // max(_TRIAL_WIDTH, len(own)),
                rounded=rounded,
                scales=scale,
            )
            targets[group] = rounded.transpose(0, 1).flatten(1)
            errors[group] = weights[group] - targets[group]
            scales.append(scale.view(-1, 1, PANEL))
        return targets, torch.stack(scales, dim=1)


def _second_moments(rows: Tensor) -> Tensor:
    """`rows.T @ rows`, in about half the time."""
    k = rows.shape[1]
    moments = torch.empty(k, k)
    for start in range(0, k, _BAND):
        band = rows[:, start : start + _BAND].T @ rows[:, start:]
        moments[start : start + _BAND, start:] = band
        moments[start:, start : start + _BAND] = band.T
    return moments


def _rotate(rows: Tensor, factors: Tensor) -> Tensor:
    """Multiplies each row by `factors`, of shape (blocks, 32), and by H."""
    blocks = functional.pad(rows, (0, factors.numel() - rows.shape[1])).contiguous().unflatten(1, factors.shape)
    return hadamard_by_product(blocks * factors).flatten(1)
