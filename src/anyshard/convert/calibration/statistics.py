"""Measures how large each input of each matrix is."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from anyshard.models.matrices import Matrix, first_users
from anyshard.quant import column_squares

# Each expert counts as having also seen this many rows like those of a typical expert.
_BORROWED_ROWS = 16


class InputStatistics:
    """The mean square of each input column. Layers that share a weight share theirs."""

    def __init__(self, model: nn.Module, matrices: Mapping[str, Matrix]) -> None:
        self._users = first_users(model, matrices)
        shapes = {name: (each.experts or 1, each.inputs) for name, each in matrices.items()}
        self._sums = {name: torch.zeros(shapes[name], dtype=torch.float64) for name in self._users.values()}
        self._rows = {name: torch.zeros(len(sums), 1, dtype=torch.float64) for name, sums in self._sums.items()}

    def add(self, name: str, expert: int | None, x: Tensor) -> None:
        if x.numel():
            squares = column_squares(x.reshape(-1, x.shape[-1]))
            if not squares.isfinite().all():
                raise ValueError(f"the input of {name} holds NaN, infinity, or a value whose square is infinite")
            self._sums[self._users[name]][expert or 0] += squares
            self._rows[self._users[name]][expert or 0] += x.numel() // x.shape[-1]

    def mean_squares(self, name: str) -> Tensor | None:
        """One row for each expert, or one in all. It is None if the matrix has had no input."""
        sums, rows = self._sums[self._users[name]], self._rows[self._users[name]]
        was_reached = rows.flatten() > 0
        if not was_reached.any():
            return None
        typical = (sums[was_reached] / rows[was_reached]).median(dim=0).values
        return (sums + _BORROWED_ROWS * typical) / (rows + _BORROWED_ROWS)
