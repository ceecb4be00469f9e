"""Dropout masks that depend on each element's place in the whole batch, so that a rank can draw its part alone.

Each index of each dim has a random odd number, from a counter-based hash. An element is kept if the product of its
indices' numbers, modulo 2**32, is above a threshold. That takes one multiplication for each element, on any device.
Since indices count, and not offsets in memory, padding a dim at its end leaves the other elements' masks as they were.
"""

import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from anyshard import _torch
from anyshard.comm.randomness import draw_seed

_MAX_REMEMBERED = 1 << 15  # dropout calls that may lie between a forward pass and its recomputation


class Mask(NamedTuple):
    """Says which mask one call of dropout gets, and which rows of it this rank has."""

    seed: tuple[int, int]  # the user's, and the number of the forward pass
    call: tuple[int, ...]  # the place of the wrapper in the step, and of this call in the pass
    first_row: int
    rows: int
    rows_come_second: bool

    def draw(
        self, shape: Sequence[int], p: float, like: Tensor, indices: Mapping[int, Sequence[int]] | None = None
    ) -> Tensor:
        """0 with probability `p`, and else 1. For a dim that is split too, `indices` has this rank's."""
        coordinates = [np.asarray((indices or {}).get(dim, np.arange(size))) for dim, size in enumerate(shape or [1])]
        dim = self._dim_of_rows(shape)
        # A dim may hold several slices of each row, as after `flatten`. One with no rows at all is this rank's own.
        per_row = len(coordinates[dim]) // self.rows if self._has_rows(shape, dim) else len(coordinates[dim])
        row, part = np.divmod(np.arange(len(coordinates[dim])), max(per_row, 1))
        coordinates[dim] = (row + self.first_row << 32) + part
        factors = []
        for axis, each in enumerate(coordinates):
            salt = xxhash.xxh3_64_intdigest(repr((self.seed, self.call, axis)).encode())
            factors.append(torch.from_numpy(_odd_numbers(each, salt)).to(like.device))
        product = factors[0]
        for factor in factors[1:]:
            product = product[..., None] * factor
        threshold = min(math.floor(p * 2**32) - 2**31, 2**31 - 1)
        return product.ge_(threshold).view(tuple(shape)).to(like.dtype)

    def _has_rows(self, shape: Sequence[int], dim: int) -> bool:
        return len(shape) > dim and self.rows > 0 and shape[dim] % self.rows == 0

    def _dim_of_rows(self, shape: Sequence[int]) -> int:
        if len(shape) < 3 or shape[1] != self.rows:
            return 0
        return int((self.rows_come_second and len(shape) == 3) or not self._has_rows(shape, 0))


def _odd_numbers(counters: np.ndarray, salt: int) -> np.ndarray:
    """SplitMix64's outputs at these places of the stream `salt`, cut to 32 bits."""
    z = counters.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return ((z >> np.uint64(32)) | np.uint64(1)).astype(np.uint32).view(np.int32)


# Gives the next call's mask. It is passed the mask of an earlier call that found the generator in the same state.
Source = Callable[[Mask | None], Mask]

_running = threading.local()
# Activation checkpointing restores torch's generator, so its state names a call again when that is recomputed.
_by_generator_state: OrderedDict[int, Mask] = OrderedDict()


@contextmanager
def drawing_from(source: Source | None) -> Iterator[None]:
    outer, _running.source = getattr(_running, "source", None), source
    try:
        yield
    finally:
        _running.source = outer


def next_mask() -> Mask | None:
    """The mask for the call of dropout that is running, or None if it is to draw torch's own."""
    source: Source | None = getattr(_running, "source", None)
    if source is None and not _by_generator_state:
        return None
    with _torch.without_dispatch_modes():  # selective checkpointing must see the same ops in both runs
        state = xxhash.xxh3_64_intdigest(torch.default_generator.get_state().numpy().data)
        if _torch.backward_id() >= 0:
            mask = _by_generator_state.get(state)
        elif source is None:
            _by_generator_state.pop(state, None)
            return None
        else:
            mask = _by_generator_state[state] = source(_by_generator_state.pop(state, None))
            if len(_by_generator_state) > _MAX_REMEMBERED:
                _by_generator_state.popitem(last=False)
        if mask is not None:
            draw_seed(torch.default_generator)
    return mask
