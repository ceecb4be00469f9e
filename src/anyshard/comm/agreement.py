"""Checks that ranks hold the same values. If not, they would add up unrelated parts."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard._buffers import fingerprint, slabs
from anyshard.comm.context import MeshContext

_FLOAT_LIMIT = 1e4  # masks hold huge values, which would hide all others
_FLOAT_TOLERANCE = 1e-3


class _Summary(NamedTuple):
    digest: float  # of the shapes and integers
    norm: float  # of the floats
    projection: float  # of the floats, on a fixed direction


def require_alike(
    context: MeshContext, tensors: list[Tensor], requirement: str, hashes: Sequence[int] = ()
) -> list[bool]:
    """Raises on every rank unless all have the same tensors. Floats may differ by rounding.

    `hashes` travel in the same collective. For each, the result says whether all ranks gave the same one.
    """
    own = [*_summarize(tensors), *map(_as_float, hashes)]
    gathered = torch.tensor(own, dtype=torch.float64, device=context.device)
    for group in reversed(context.groups):
        gathered = group.all_gather(gathered, [len(gathered)] * group.size)
    rows, length = gathered.view(context.size, -1).tolist(), len(_Summary._fields)
    first, *others = (_Summary(*row[:length]) for row in rows)
    for rank, other in enumerate(others, 1):
        distance = math.dist((other.norm, other.projection), (first.norm, first.projection))
        if other.digest != first.digest or distance > _FLOAT_TOLERANCE * first.norm:
            raise ValueError(f"{requirement}, but rank {rank}'s differ from rank 0's")
    return [len(set(column)) == 1 for column in zip(*(row[length:] for row in rows))]


def _as_float(digest: int) -> float:
    return float(digest >> 11)  # few enough bits for a float64


def _summarize(tensors: list[Tensor]) -> _Summary:
    shapes = torch.tensor([size for x in tensors for size in x.shape])
    integers = [x for x in tensors if not x.is_floating_point()]
    norm = projection = 0.0
    for slab in (slab for x in tensors if x.is_floating_point() for slab in slabs(x.detach())):
        flat = slab.flatten().float().nan_to_num(0).clamp_(-_FLOAT_LIMIT, _FLOAT_LIMIT)
        direction = torch.arange(len(flat), device=flat.device).float().mul_(1.618).cos_()
        norm = math.hypot(norm, float(flat.norm()))
        projection += float(direction.mul_(flat).sum())
    return _Summary(_as_float(fingerprint([shapes, *integers])), norm, projection)
