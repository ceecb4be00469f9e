"""What each mesh axis does with a tensor: the placements that users write, and the layouts they stand for.

Axes are independent. Where two shard the same dim, a rank holds the indices that both give it.
"""

import operator
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import reduce
from itertools import pairwise, product
from typing import NamedTuple

from anyshard.layout.indices import Indices
from anyshard.layout.runs import Runs

REDUCTIONS = ("sum", "prod", "max", "min")
Shape = tuple[int, ...]


@dataclass(frozen=True, repr=False)
class Shard:
    """Divides `dim` into one shard for each rank. Without `sizes` they are balanced: 9 on 4 is 3, 2, 2, 2."""

    dim: int
    sizes: Sequence[int] | None = None

    def __post_init__(self) -> None:
        try:
            if isinstance(self.sizes, (Set, Mapping)):
                raise TypeError("these have no order")
            object.__setattr__(self, "dim", operator.index(self.dim))
            if self.sizes is not None:
                object.__setattr__(self, "sizes", tuple(map(operator.index, self.sizes)))
        except TypeError as error:
            raise TypeError(f"Shard takes an int and a list of ints, not {self.dim!r} and {self.sizes!r}") from error

    def __repr__(self) -> str:
        return f"Shard({self.dim})" if self.sizes is None else f"Shard({self.dim}, sizes={self.sizes})"


@dataclass(frozen=True, repr=False)
class _InterleavedShard(Shard):
    """A tensor's placement where the ranks' indices interleave, as after `cat`. `sizes` are each rank's totals."""

    runs: Runs = field(kw_only=True)

    def __repr__(self) -> str:
        return f"Shard({self.dim}, sizes={self.sizes}, interleaved)"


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
    """A `Shard` worked out for one tensor: `dim` is not negative, and `runs` gives the owner of each index."""

    dim: int
    runs: Runs


Placement = Shard | Replicate | Partial
ResolvedPlacement = ResolvedShard | Replicate | Partial
Layout = tuple[ResolvedPlacement, ...]  # one for each mesh axis
REPLICATE = Replicate()


def runs_along(layout: Sequence[ResolvedPlacement], dim: int) -> list[Runs]:
    """The runs of each mesh axis that shards `dim`."""
    return [placement.runs for placement in layout if isinstance(placement, ResolvedShard) and placement.dim == dim]


def without_partial(layout: Layout) -> Layout:
    """The layout after every partial value has been reduced."""
    return tuple(REPLICATE if isinstance(placement, Partial) else placement for placement in layout)


def gradient_layout(layout: Layout) -> Layout:
    """The layout of the gradient of a tensor that has this layout. Each addend of a sum gets the whole gradient."""
    if any(isinstance(placement, Partial) and placement.reduce_op != "sum" for placement in layout):
        raise NotImplementedError("the local parts of a pending max, min or product have no gradient of their own")
    return without_partial(layout)


def resolve(
    placements: Sequence[Placement], shape: Shape, mesh_shape: Shape, divide: Callable[[int, int], Runs] = Runs.balanced
) -> Layout:
    """The layout that these placements give a tensor of this shape.

    Where a `Shard` has no sizes, `divide(size, ranks)` chooses them, within each piece that earlier axes have made.
    """
    _check(placements, len(shape), mesh_shape)
    layout: list[ResolvedPlacement] = []
    for placement, ranks in zip(placements, mesh_shape):
        if not isinstance(placement, Shard):
            layout.append(placement)
            continue
        dim = placement.dim % len(shape)
        if placement.sizes is None:
            earlier_cuts = {stop for earlier in runs_along(layout, dim) for _, _, stop in earlier.spans()}
            pieces = pairwise(sorted({0, shape[dim], *earlier_cuts}))
            runs = Runs.concat(divide(stop - start, ranks) for start, stop in pieces)
        elif sum(placement.sizes) != shape[dim]:
            raise ValueError(
                f"the sizes of {placement} add up to {sum(placement.sizes)}, but that dim has {shape[dim]}"
            )
        elif isinstance(placement, _InterleavedShard) and placement.runs.sizes(ranks) == placement.sizes:
            runs = placement.runs
        else:
            runs = Runs.from_sizes(placement.sizes)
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
    """The public placements that stand for a layout. This is the inverse of `resolve`."""
    return tuple(
        _as_shard(placement, ranks) if isinstance(placement, ResolvedShard) else placement
        for placement, ranks in zip(layout, mesh_shape)
    )


def _as_shard(resolved: ResolvedShard, ranks: int) -> Shard:
    sizes = resolved.runs.sizes(ranks)
    if resolved.runs == Runs.from_sizes(sizes):
        return Shard(resolved.dim, sizes)
    return _InterleavedShard(resolved.dim, sizes, runs=resolved.runs)


def from_local_shapes(
    placements: Sequence[Placement], shapes: Sequence[Shape], mesh_shape: Shape
) -> tuple[Shape, Layout]:
    """The global shape and layout that the ranks' local shapes, in row-major order, add up to."""
    mismatch = ValueError(f"the ranks' local shapes {list(shapes)} do not fit together as {placements}")
    if len({len(shape) for shape in shapes}) > 1:
        raise mismatch
    ndim = len(shapes[0])
    _check(placements, ndim, mesh_shape)
    shape_at = dict(zip(product(*map(range, mesh_shape)), shapes))
    shape = list(shapes[0])
    sized_placements = list(placements)
    for dim in range(ndim):
        shards = {axis: p for axis, p in enumerate(placements) if isinstance(p, Shard) and p.dim % ndim == dim}
        stated_sizes = [shard.sizes for shard in shards.values() if shard.sizes is not None]
        if shards and len(stated_sizes) == len(shards):
            shape[dim] = sum(stated_sizes[0])
            continue
        # Ranks that differ only along other axes hold the same indices of this dim, and so count once.
        lengths = {}
        for coordinate, local in shape_at.items():
            owners = tuple(coordinate[axis] for axis in shards)
            lengths[owners] = local[dim]
        shape[dim] = sum(lengths.values())
        for nth, (axis, shard) in enumerate(shards.items()):
            if shard.sizes is None:
                runs = Runs.of((owners[nth], length) for owners, length in lengths.items())
                sized_placements[axis] = _as_shard(ResolvedShard(dim, runs), mesh_shape[axis])
    layout = resolve(sized_placements, tuple(shape), mesh_shape)
    if any(local_shape(layout, tuple(shape), coordinate) != local for coordinate, local in shape_at.items()):
        raise mismatch
    return tuple(shape), layout


def local_indices(layout: Layout, dim: int, size: int, coordinate: Shape) -> Indices:
    """The indices of `dim` that the rank at `coordinate` holds."""
    given = [
        placement.runs.indices(rank)
        for placement, rank in zip(layout, coordinate)
        if isinstance(placement, ResolvedShard) and placement.dim == dim
    ]
    return reduce(operator.and_, given) if given else Indices.of_slice(0, size)


def local_shape(layout: Layout, shape: Shape, coordinate: Shape) -> Shape:
    """The shape of the shard that the rank at `coordinate` holds."""
    sizes = list(shape)
    for placement, rank in zip(layout, coordinate):
        if isinstance(placement, ResolvedShard):
            dim = placement.dim
            if sizes[dim] == shape[dim]:
                sizes[dim] = placement.runs.local_size(rank)
            else:  # an earlier axis shards this dim too
                sizes[dim] = local_indices(layout, dim, shape[dim], coordinate).total
    return tuple(sizes)


def seen_from(shard: ResolvedShard, others: Layout, coordinate: Shape) -> ResolvedShard:
    """`shard` restricted to the indices that the other axes leave to the rank at `coordinate`."""
    if not runs_along(others, shard.dim):
        return shard
    remaining = local_indices(others, shard.dim, shard.runs.size, coordinate)
    return ResolvedShard(shard.dim, shard.runs.within(remaining))
