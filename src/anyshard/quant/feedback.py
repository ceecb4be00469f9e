"""Quantizes a rotated weight with error feedback, so that its outputs on some inputs change least.

With the inputs' second moments factored as `U @ diag(costs) @ U.T`, where U is upper triangular with ones on its
diagonal, the outputs' squared error is a sum with one term for each column, which depends on the earlier columns'
errors alone. So the columns are rounded in order, each to the value that makes up for those before it.
Within a trellis's group, that order is the order of its sequence.
"""

import torch
from torch import Tensor
from torch.nn import functional

from anyshard._buffers import allocate
from anyshard._kernels import kernel_set
from anyshard.quant.codec import from_sequence, to_sequence
from anyshard.quant.column_scales import choose_column_scales
from anyshard.quant.format import PackedWeight
from anyshard.quant.packing import pack, to_panels, to_rows
from anyshard.quant.rotation import as_floats, by_rotation, hadamard
from anyshard.spec.quant_format import BLOCK, PANEL, QuantFormat, native_format
from anyshard.spec.schemes import TRELLIS

# Damping is added to each column's mean square, as a part of it. With few rows for each column, the moments between
# columns fit the sample far better than they would other inputs, and need more of it.
_LEAST_DAMPING = 0.01
_DAMPING_BY_COLUMNS = 3.0  # times the number of columns over that of rows
_QUIET = 0.1  # of a typical column's mean square, which each is damped as if it also had
# How much of what is missing from the outputs to make up for. All of it would fit the sample's chance errors too.
_AIM = 0.5
# How many larger and smaller scales to try for a group of up to this width. A wider one costs more, and gets fewer.
_TRIALS, _TRIAL_WIDTH = 16, 64
_TRELLIS_TRIALS = 3  # each of which searches many sequences already
_TINY = torch.finfo(torch.float32).tiny
_BAND = 512  # rows that are computed at a time


class InputMoments:
    """The second moments of a layer's inputs, and how those differ from the float model's."""

    def __init__(self, inputs: Tensor, originals: Tensor | None = None, channels: int = 0) -> None:
        """Takes float32 rows. `channels` is about how many will be quantized, and affects only the speed."""
        rows, columns = inputs.shape
        self.damped = _second_moments(inputs)
        self.mean_squares = self.damped.diagonal() / rows
        diagonal, damping = self.damped.diagonal(), _LEAST_DAMPING + _DAMPING_BY_COLUMNS * columns / rows
        diagonal += damping * (diagonal + _QUIET * diagonal.median())
        self._inputs, self._originals, self._of_differences = inputs, originals, None
        if originals is not None and columns * (rows + channels) < 2 * rows * channels:
            self._of_differences = (originals - inputs).T @ inputs

    def column_scales(self, weight_squares: Tensor) -> Tensor:
        """They follow the inputs' sizes less than they would with no feedback, which favours large inputs itself."""
        return choose_column_scales(self.mean_squares.sqrt(), weight_squares)

    def of_missing_outputs(self, weight: Tensor) -> Tensor | None:
        """The moments of the inputs with what each channel's outputs lack, as (channels, columns)."""
        if self._originals is None:
            return None
        if self._of_differences is not None:
            return weight @ self._of_differences
        bands = zip(self._originals.split(_BAND), self._inputs.split(_BAND))
        return torch.cat([(originals - inputs) @ weight.T for originals, inputs in bands]).T @ self._inputs


class ErrorFeedback:
    """What some inputs say about how a layer's errors can cancel."""

    def __init__(self, inputs: InputMoments, column_scales: Tensor, settings: QuantFormat) -> None:
        self._inputs, self._column_scales = inputs, column_scales
        self._format = settings.sized(0, len(inputs.damped))
        moments = self._rotate_inputs(self._rotate_inputs(inputs.damped).T)
        # Columns may be silent, or padding.
        of_blocks = moments.diagonal().view(-1, BLOCK).mean(1).repeat_interleave(BLOCK)
        moments.diagonal().add_(_LEAST_DAMPING * (of_blocks + _LEAST_DAMPING * of_blocks.mean()) + _TINY)
        # Cholesky's factor is lower triangular, so U is that of the columns in reverse.
        moments = moments.flip(0, 1)
        moments = torch.linalg.cholesky(moments)  # a step at a time, so that two copies at most exist
        factor = moments.flip(0, 1)
        self._costs = factor.diagonal().square()
        self._shares = factor.div_(factor.diagonal().clone())

    def _rotate(self, rows: Tensor, factors: Tensor, inverts: bool = False) -> Tensor:
        """Multiplies each row by (blocks, 32) `factors`, and by H or its inverse, in the order of rounding."""

        def transform(values: Tensor) -> Tensor:
            matrix = hadamard(torch.eye(values.shape[-1])) / (values.shape[-1] if inverts else 1)
            return values @ (to_sequence(matrix) if self._format.scheme == TRELLIS else matrix)

        rotated = allocate((len(rows), factors.numel()), torch.float32)
        for band, out in zip(rows.split(_BAND), rotated.split(_BAND)):
            blocks = functional.pad(band, (0, out.shape[1] - band.shape[1])).contiguous().unflatten(1, factors.shape)
            out.copy_(by_rotation(transform, blocks * factors, self._format).flatten(1))
        return rotated

    def _rotate_inputs(self, rows: Tensor) -> Tensor:
        return self._rotate(rows, as_floats(self._column_scales))

    def encode(self, weight: Tensor) -> PackedWeight:
        """Quantizes some channels."""
        n, k = weight.shape
        weights = self._rotate(weight, 1 / as_floats(self._column_scales), inverts=True)
        weights = functional.pad(weights, (0, 0, 0, -n % PANEL)).T.contiguous()
        targets = weights.clone()
        missing = self._inputs.of_missing_outputs(weight)
        if missing is not None:  # the least-squares correction, as a shift of each column's term
            pull = self._rotate_inputs(missing).T
            pull = torch.linalg.solve_triangular(self._shares, pull, upper=True, unitriangular=True)
            targets[:, :n] += _AIM * pull / self._costs[:, None]
        codes, scales = self._round(weights, targets)
        plain = pack(codes[:n], scales[:n], bits=self._format.bits, group_size=self._format.group_size)
        return plain._replace(format=self._format.sized(n, k), column_scales=self._column_scales)

    def _round(self, weights: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Takes (columns, channels), and gives each channel's codes and scales."""
        width, errors, channels = self._format.group_blocks * BLOCK, torch.empty_like(weights), weights.shape[1]
        is_trellis, all_codes, scales = self._format.scheme == TRELLIS, [], []
        for start in range(0, len(weights), width):
            group = slice(start, start + width)
            own = torch.addmm(targets[group], self._shares[:start, group].T, errors[:start])
            rounded, scale = torch.empty(channels // PANEL, len(own), PANEL), torch.empty(channels)
            codes = torch.empty_like(rounded, dtype=torch.int32)
            kernel_set().feed_back(
                native_format(self._format.sized(channels, len(own))),
                weights=to_panels(weights[group].T),
                targets=to_panels(own.T),
                shares=self._shares[group, group].contiguous(),
                costs=self._costs[group],
                trials=_TRELLIS_TRIALS if is_trellis else _TRIALS * _TRIAL_WIDTH // max(_TRIAL_WIDTH, len(own)),
                rounded=rounded,
                codes=codes,
                scales=scale,
            )
            errors[group] = weights[group] - rounded.transpose(0, 1).flatten(1)
            rows = to_rows(codes.byte(), channels)
            all_codes.append(from_sequence(rows) if is_trellis else rows)
            scales.append(scale)
        return torch.cat(all_codes, dim=1), torch.stack(scales, dim=1)


def _second_moments(rows: Tensor) -> Tensor:
    """`rows.T @ rows`, in about half the time."""
    k = rows.shape[1]
    moments = allocate((k, k), torch.float32)
    for start in range(0, k, _BAND):
        band = rows[:, start : start + _BAND].T @ rows[:, start:]
        moments[start : start + _BAND, start:] = band
        moments[start:, start : start + _BAND] = band.T
    return moments
