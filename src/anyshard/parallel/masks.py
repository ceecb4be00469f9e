"""Dropout masks that depend on each element's place in the whole batch, so that a rank can draw its part alone.

Each index of each dim has a random odd number, from a counter-based hash. An element is kept if the product of its
indices' numbers, modulo 2**32, is above a threshold. That takes one multiplication for each element, on any device.
Since indices count, and not offsets in memory, padding a dim at its end leaves the other elements' masks as they were.
"""

import functools
import math
import threading
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import torch
import xxhash
from torch import Tensor

from anyshard import _torch
from anyshard.distributed.generators import draw_seed

_MAX_REMEMBERED = 1 << 15  # dropout calls that may lie between a forward pass and its recomputation

Split = tuple[int, tuple[int, ...]]  # a dim that tensor parallelism divides, and this rank's indices of it


class Mask(NamedTuple):
    """Says which mask one call of dropout gets, and which rows of it this rank has."""

    seed: tuple[int, int]  # the user's, and the number of the forward pass
    call: tuple[int, ...]  # the place of the wrapper in the step, and of this call in the pass
    first_row: int
    rows: int
    rows_come_second: bool
    owner: object = None  # stands for the wrapper

    def draw(self, shape: Sequence[int], p: float, like: Tensor, split: Split | None = None) -> Tensor:
        """0 with probability `p`, and else 1, in the dtype and on the device of `like`."""
        sizes = tuple(shape) or (1,)
        counters = _counters(sizes, self.first_row, self.rows, self._dim_of_rows(sizes), split)
        salt = xxhash.xxh3_64_intdigest(repr((self.seed, self.call)).encode())
        product, *factors = torch.from_numpy(_odd_numbers(counters, salt)).to(like.device).split_with_sizes(sizes)
        for factor in factors:
            product = product.unsqueeze(-1) * factor
        threshold = min(math.floor(p * 2**32) - 2**31, 2**31 - 1)
        return product.ge_(threshold).to(like.dtype).view(tuple(shape))

    def _dim_of_rows(self, shape: Sequence[int]) -> int:
        if len(shape) < 3 or shape[1] != self.rows or not self.rows:
            return 0
        return int((self.rows_come_second and len(shape) == 3) or shape[0] % self.rows != 0)


@functools.lru_cache(maxsize=16)
def _counters(shape: tuple[int, ...], first_row: int, rows: int, dim_of_rows: int, split: Split | None) -> np.ndarray:
    """A number of its own for each index of each dim, end to end."""
    indices = [np.arange(size) for size in shape]
    if split is not None:
        indices[split[0]] = np.array(split[1], dtype=np.int64)
    # A dim may hold several slices of each row, as after `flatten`. If it shows no rows, all go to this rank's first.
    size = shape[dim_of_rows]
    row, part = np.divmod(np.arange(size), max(1, size // rows if rows and size % rows == 0 else size))
    indices[dim_of_rows] = (row + first_row << 28) + part
    return np.concatenate([each + (dim << 58) for dim, each in enumerate(indices)]).astype(np.uint64)


def _odd_numbers(counters: np.ndarray, salt: int) -> np.ndarray:
    """SplitMix64's outputs at these places of the stream `salt`, cut to 32 bits."""
    z = counters * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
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
