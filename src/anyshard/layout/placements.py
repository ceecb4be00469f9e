"""What each mesh axis does with a tensor: the placements that users write, and the layouts they stand for.

Axes are independent. Where two cut the same dim, a device holds the indices that both give it.
"""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import product
from typing import NamedTuple

from anyshard.layout.runs import Ranges, Runs, intersect, pieces, total

REDUCTIONS = ("sum", "prod", "max", "min")
Shape = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Shard:
    """Cuts `dim` into one piece for each rank. Without `sizes` they are balanced: 9 on 4 is 3, 2, 2, 2."""

    dim: int
    sizes: Sequence[int] | None = None
    # Set where the pieces interleave, as after `cat`. Then `sizes` are each rank's totals.
    _runs: Runs | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "dim", operator.index(self.dim))
        if self.sizes is not None:
            object.__setattr__(self, "sizes", tuple(map(operator.index, self.sizes)))

    def __repr__(self) -> str:
        sizes = "" if self.sizes is None else f", sizes={self.sizes}"
        return f"Shard({self.dim}{sizes}{', interleaved' if self._runs else ''})"


@dataclass(frozen=True)
class Replicate:
    """Every rank holds the same values."""


@dataclass(frozen=True, repr=False)
class Partial:
    """The value is the ranks' local tensors combined by `reduce_op`, which has not happened yet."""

    reduce_op: str = "sum"

    def __post_init__(self) -> None:
        if self.reduce_op not in REDUCTIONS:
            raise ValueError(f"Partial takes one of {REDUCTIONS}, not {self.reduce_op!r}")

    def __repr__(self) -> str:
        return f"Partial({self.reduce_op!r})"


class ResolvedShard(NamedTuple):
    """A `Shard` that has met its tensor."""

    dim: int
    runs: Runs


Placement = Shard | Replicate | Partial
ResolvedPlacement = ResolvedShard | Replicate | Partial
Layout = tuple[ResolvedPlacement, ...]
REPLICATE = Replicate()


def runs_along(layout: Sequence[ResolvedPlacement], dim: int) -> list[Runs]:
    return [axis.runs for axis in layout if isinstance(axis, ResolvedShard) and axis.dim == dim]


def without_partial(layout: Layout) -> Layout:
    return tuple(REPLICATE if isinstance(axis, Partial) else axis for axis in layout)


def resolve(
    placements: Sequence[Placement], shape: Shape, mesh_shape: Shape, divide: Callable[[int, int], Runs] = Runs.balanced
) -> Layout:
    """The layout that these placements give a tensor of this shape. `divide` cuts where sizes are not given."""
    _check(placements, len(shape), mesh_shape)
    layout: list[ResolvedPlacement] = []
    for placement, ranks in zip(placements, mesh_shape):
        if not isinstance(placement, Shard):
            layout.append(placement)
            continue
        dim = placement.dim % len(shape)
        if placement.sizes is None:
            earlier = pieces(runs_along(layout, dim), shape[dim])
            runs = Runs.concat(divide(stop - start, ranks) for start, stop in earlier)
        elif sum(placement.sizes) != shape[dim]:
            raise ValueError(
                f"the sizes of {placement} add up to {sum(placement.sizes)}, but that dim has {shape[dim]}"
            )
        else:
            runs = placement._runs or Runs.from_sizes(placement.sizes)
        layout.append(ResolvedShard(dim, runs))
    return tuple(layout)


def _check(placements: Sequence[Placement], ndim: int, mesh_shape: Shape) -> None:
    if not isinstance(placements, Sequence) or not all(isinstance(p, Placement) for p in placements):
        raise TypeError(f"expected a list of anyshard's Shard, Replicate or Partial, not {placements!r}")
    if len(placements) != len(mesh_shape):
        raise ValueError(f"a mesh of shape {mesh_shape} needs one placement for each axis, not {placements}")
    if len({p for p in placements if isinstance(p, Partial)}) > 1:
        raise ValueError(f"different pending reductions have no defined order: {placements}")
    for placement, ranks in zip(placements, mesh_shape):
        if not isinstance(placement, Shard):
            continue
        if not -ndim <= placement.dim < ndim:
            raise ValueError(f"{placement} names a dim that a tensor of {ndim} dims does not have")
        if placement.sizes is not None and len(placement.sizes) != ranks:
            raise ValueError(f"{placement} needs one size for each of the {ranks} ranks")
        if placement.sizes is not None and min(placement.sizes) < 0:
            raise ValueError(f"{placement} has a negative size")


def as_placements(layout: Layout, mesh_shape: Shape) -> tuple[Placement, ...]:
    """The inverse of `resolve`."""
    return tuple(_shard(a, ranks) if isinstance(a, ResolvedShard) else a for a, ranks in zip(layout, mesh_shape))


def _shard(cut: ResolvedShard, ranks: int) -> Shard:
    sizes = cut.runs.sizes(ranks)
    shard = Shard(cut.dim, sizes)
    if cut.runs != Runs.from_sizes(sizes):
        object.__setattr__(shard, "_runs", cut.runs)
    return shard


def from_local_shapes(
    placements: Sequence[Placement], shapes: Sequence[Shape], mesh_shape: Shape
) -> tuple[Shape, Layout]:
    """The global shape and layout that the devices' local shapes, in row-major order, add up to."""
    mismatch = ValueError(f"the ranks' local shapes {list(shapes)} do not fit together as {placements}")
    if len({len(shape) for shape in shapes}) > 1:
        raise mismatch
    _check(placements, len(shapes[0]), mesh_shape)
    by_device = dict(zip(product(*map(range, mesh_shape)), shapes))
    shape, stated = list(shapes[0]), list(placements)
    for dim in range(len(shape)):
        shards = {a: p for a, p in enumerate(placements) if isinstance(p, Shard) and p.dim % len(shape) == dim}
        if shards and all(shard.sizes is not None for shard in shards.values()):
            shape[dim] = sum(next(iter(shards.values())).sizes or ())
            continue
        lengths = {tuple(device[axis] for axis in shards): local[dim] for device, local in by_device.items()}
        shape[dim] = sum(lengths.values())
        for nth, (axis, shard) in enumerate(shards.items()):
            if shard.sizes is None:
                runs = Runs.of((owners[nth], length) for owners, length in lengths.items())
                stated[axis] = _shard(ResolvedShard(dim, runs), mesh_shape[axis])
    layout = resolve(stated, tuple(shape), mesh_shape)
    if any(local_shape(layout, tuple(shape), device) != local for device, local in by_device.items()):
        raise mismatch
    return tuple(shape), layout


def local_ranges(layout: Layout, dim: int, size: int, coordinate: Shape) -> Ranges:
    """The indices of `dim` that the device at `coordinate` holds."""
    ranges = [(0, size)] if size else []
    for axis, rank in zip(layout, coordinate):
        if isinstance(axis, ResolvedShard) and axis.dim == dim:
            ranges = intersect(ranges, axis.runs.ranges(rank))
    return ranges


def local_shape(layout: Layout, shape: Shape, coordinate: Shape) -> Shape:
    sizes = list(shape)
    for axis, rank in zip(layout, coordinate):
        if isinstance(axis, ResolvedShard):
            dim = axis.dim
            is_whole = sizes[dim] == shape[dim]
            sizes[dim] = (
                axis.runs.local_size(rank) if is_whole else total(local_ranges(layout, dim, shape[dim], coordinate))
            )
    return tuple(sizes)


def seen_from(cut: ResolvedShard, others: Layout, coordinate: Shape) -> ResolvedShard:
    """`cut` over just the indices that the other axes leave to the device at `coordinate`."""
    if not runs_along(others, cut.dim):
        return cut
    return ResolvedShard(cut.dim, cut.runs.within(local_ranges(others, cut.dim, cut.runs.size, coordinate)))
