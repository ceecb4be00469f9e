"""Checks that ranks hold the same values. If not, they would add up unrelated parts."""

import functools
import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from anyshard import _torch
from anyshard._buffers import fingerprint, slabs
from anyshard.distributed.context import MeshContext
from anyshard.distributed.group import Group
from anyshard.distributed.tracing import on_behalf_of

_GIVEN_TOLERANCE = 1e-3  # for values that the caller gives
COMPUTED_TOLERANCE = 1e-2  # for those that a model computes, as other CPUs may round 16 bits the other way
_FREQUENCIES = (0.7, 1.618, 2.3)  # of the waves on which floats are projected
_SKETCH_SIZE = len(_FREQUENCIES) + 1
_ROW_SIZE = 256
_MOST_UNCHECKED = 1024
_SAMPLE_SIZE = 4096


class Summary:
    """A few numbers that stand for any tensors: a hash of their shapes and integers, and a sketch of their floats."""

    def __init__(self, tensors: Iterable[Tensor] = ()) -> None:
        self._shapes: list[int] = []
        self._integers: list[Tensor] = []
        self._sketches: list[Tensor] = []
        for tensor in tensors:
            self.add(tensor)

    def add(self, tensor: Tensor) -> None:
        self._shapes += tensor.shape
        if not tensor.is_floating_point():
            self._integers.append(tensor.detach())
        elif tensor.numel():
            for slab in slabs(tensor.detach()):
                self._sketches.append(_sketch(slab, position=len(self._sketches)))

    def require_alike(
        self, context: MeshContext, requirement: str, hashes: Sequence[int] = (), tolerance: float = _GIVEN_TOLERANCE
    ) -> list[bool]:
        """Raises on every rank unless all have summarized the same tensors. Floats may differ by about `tolerance`.

        `hashes` travel in the same collective. For each, the result says whether all ranks gave the same one.
        """
        return self._compare(context.groups, context.device, requirement, hashes, tolerance)

    def _compare(
        self, groups: Sequence[Group], device: torch.device, requirement: str, hashes: Sequence[int], tolerance: float
    ) -> list[bool]:
        digest = fingerprint([torch.tensor(self._shapes), *self._integers])
        own = [*self._sum_of_sketches(device), *map(_as_float, (digest, *hashes))]
        gathered = torch.tensor(own, dtype=torch.float64, device=device)
        for group in reversed(groups):
            gathered = group.all_gather(gathered, [len(gathered)] * group.size)
        rows = gathered.view(-1, len(own)).tolist()
        sketches = [row[:_SKETCH_SIZE] for row in rows]
        digests, *columns = zip(*(row[_SKETCH_SIZE:] for row in rows))
        limit = tolerance * math.sqrt(len(self._sketches))  # their rounding errors are independent
        for rank in range(1, len(rows)):
            if digests[rank] != digests[0] or math.dist(sketches[rank], sketches[0]) > limit:
                raise ValueError(f"{requirement}, but rank {rank}'s differ from rank 0's")
        return [len(set(column)) == 1 for column in columns]

    def _sum_of_sketches(self, device: torch.device) -> list[float]:
        if not self._sketches:
            return [0.0] * _SKETCH_SIZE
        return torch.stack([sketch.to(device) for sketch in self._sketches]).double().sum(0).tolist()


def require_alike(context: MeshContext, tensors: list[Tensor], requirement: str) -> None:
    """Raises on every rank unless all have the same tensors. Floats may differ by rounding."""
    Summary(tensors).require_alike(context, requirement)


def require_alike_along(groups: Sequence[Group], device: torch.device, tensor: Tensor, requirement: str) -> None:
    """The same among the ranks of some axes."""
    Summary([tensor])._compare(groups, device, requirement, (), _GIVEN_TOLERANCE)


class _Unchecked:
    """The plain tensors that ops have taken for replicas since an axis's last collective."""

    def __init__(self, group: Group, device: torch.device) -> None:
        self._group, self._device = group, device
        self._summary, self._scalars = Summary(), list[Tensor | float]()
        self.ops: list[str] = []

    def add(self, tensor: Tensor, op: str) -> None:
        self.ops.append(op)
        tensor = tensor.detach()
        if not tensor.is_floating_point():
            self._summary.add(torch.tensor([fingerprint([tensor])]) if tensor.ndim else tensor.clone())
        elif not tensor.ndim:
            self._scalars.append(tensor.item() if tensor.is_cpu else tensor.clone())
        elif tensor.numel() <= _SAMPLE_SIZE:
            self._summary.add(tensor)
        else:  # a summary of the whole would take many times as long as the op
            step = tensor.numel() // _SAMPLE_SIZE | 1
            self._summary.add(tensor.take(torch.arange(0, tensor.numel(), step, device=tensor.device)))
            self._scalars.append(
                torch.linalg.vector_norm(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))
            )

    def __call__(self) -> None:
        group, count = self._group, len(self._scalars)
        ops = ", ".join(dict.fromkeys(self.ops))
        requirement = f"a plain tensor beside a sharded one must be the same on all ranks, as for an earlier {ops}"
        with on_behalf_of("comparing plain tensors"), _torch.without_dispatch_modes():
            self._summary.add(torch.tensor([count]))
            try:
                self._summary._compare([group], self._device, requirement, (), _GIVEN_TOLERANCE)
            except RuntimeError as error:
                error.add_note(f"This rank was comparing the plain tensors of {ops}: every rank must run that too")
                raise
            if count:
                scalars = torch.tensor(list(map(float, self._scalars)), dtype=torch.float64, device=self._device)
                rows = group.all_gather(scalars, [count] * group.size).view(-1, count)
                are_alike = rows.isclose(rows[0], _GIVEN_TOLERANCE, 0, equal_nan=True).all(1).tolist()
                if not all(are_alike):
                    raise ValueError(f"{requirement}, but rank {are_alike.index(False)}'s differ from rank 0's")


def require_alike_later(context: MeshContext, tensor: Tensor, op: str) -> None:
    """As `require_alike`, but it is each axis's next collective that raises, so that this op needs none."""
    for turn, group in ((group.turn, group) for group in context.groups if group.size > 1):
        unchecked = turn.before_next = turn.before_next or _Unchecked(group, context.device)
        assert isinstance(unchecked, _Unchecked)
        unchecked.add(tensor, op)
        if len(unchecked.ops) == _MOST_UNCHECKED:
            turn.settle()


def _as_float(digest: int) -> float:
    return float(digest >> 11)  # few enough bits for a float64


def _sketch(slab: Tensor, position: int) -> Tensor:
    """The projections of a slab's direction, and the logarithm of its norm.

    A relative change moves these alike at any scale, so the huge values of a mask hide no other tensor.
    """
    with torch.autocast(slab.device.type, enabled=False):
        flat = functional.pad(slab.flatten().float(), (0, -slab.numel() % _ROW_SIZE)).nan_to_num_(0)
        smallest, largest = flat.aminmax()
        scale = torch.maximum(-smallest, largest).clamp_min(torch.finfo(torch.float32).tiny)
        rows = flat.div_(scale).view(-1, _ROW_SIZE)
        norm = rows.norm().clamp_min(1)  # which is smaller only for zeros
        projections = (rows @ _row_waves(slab.device) * _waves(position, len(rows), slab.device)).sum(0)
        # Each of the two waves has a mean square of a half, which the 2 makes up for.
        return torch.cat([2 * projections / norm, (scale.log() + norm.log())[None]])


def _waves(start: int, length: int, device: torch.device) -> Tensor:
    steps = torch.arange(start, start + length, dtype=torch.float32, device=device)
    return torch.outer(steps, torch.tensor(_FREQUENCIES, dtype=torch.float32, device=device)).cos()


@functools.cache
def _row_waves(device: torch.device) -> Tensor:
    return _waves(0, _ROW_SIZE, device)
