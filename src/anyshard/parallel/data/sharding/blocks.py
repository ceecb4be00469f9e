"""Some parameters that travel together: to each rank that uses them, and as gradients back to their owners."""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard._buffers import allocate
from anyshard.layout import Layout, ResolvedShard, Shape, local_shape
from anyshard.parallel.data.sharding.layouts import Grid, model_placement
from anyshard.tensor import FromLocal, ShardedTensor, Spec, get_local, get_spec, spec_of


class GatheredWeight(Tensor):
    """A plain tensor that also notices a write through `data`. It is only a copy, so the write would be lost."""

    __torch_function__ = _torch.no_torch_function  # type: ignore[assignment]

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        _torch.increment_versions([self])


class Member(NamedTuple):
    """One parameter of a block."""

    parameter: ShardedTensor
    layout: Layout  # as it was sharded
    shape: Shape  # once it is gathered: that of this rank's part of a split model, or else the whole
    counts: list[int]  # of the elements that each rank holds
    is_split: bool


class Block:
    """Its parameters lie end to end in one flat tensor, once they are gathered."""

    def __init__(self, parameters: Sequence[nn.Parameter], grid: Grid, compute_dtype: torch.dtype | None) -> None:
        self._grid, self._compute_dtype = grid, compute_dtype
        self.members = [_member(parameter, grid) for parameter in parameters]  # type: ignore[arg-type]
        self.parameters = [member.parameter for member in self.members]
        self.counts = counts_of(self.members)

    @property
    def dtype(self) -> torch.dtype:
        """That in which the parameters are gathered, and their gradients sent."""
        own = self.parameters[0].dtype
        return self._compute_dtype if self._compute_dtype and own.is_floating_point else own

    def version(self) -> int:
        return sum(map(_torch.version, self.parameters))

    def own_part(self) -> Tensor:
        """This rank's elements, end to end."""
        if any(get_spec(each.parameter).layout != each.layout for each in self.members):
            raise RuntimeError(
                "a sharded parameter has been given another layout: wrap the module in a new DataParallel"
            )
        rank = self._grid.data.rank
        held = [get_local(member.parameter) for member in self.members if member.counts[rank]]
        if len(held) == 1 and self._grid.data.size > 1:  # alone, a rank would be given its parameter to write to
            return held[0].view(-1).to(self.dtype)
        flat = allocate((self.counts[rank],), self.dtype, self._grid.data.device)
        for member, place in zip(self.members, flat.split([member.counts[rank] for member in self.members])):
            place.copy_(get_local(member.parameter).view(-1))
        return flat

    def views_of(self, flat: Tensor) -> tuple[Tensor, ...]:
        """Each parameter's values within the gathered block."""
        pieces = flat.split([prod(member.shape) for member in self.members])
        # Not as views, or autograd would keep the block alive as their base.
        return tuple(
            _torch.alias_as(GatheredWeight, piece.view(member.shape)) for member, piece in zip(self.members, pieces)
        )

    def restore_tp_sharding(self, position: int, gathered: Tensor) -> Tensor:
        """A parameter of a split layer is still sharded along the model's axis."""
        member = self.members[position]
        if not member.is_split:
            return gathered
        return FromLocal.apply(gathered, self._spec_along_model_axis(member.parameter, gathered.dtype))

    def _spec_along_model_axis(self, parameter: Tensor, dtype: torch.dtype) -> Spec:
        assert self._grid.model is not None
        layout = (model_placement(parameter),)
        return spec_of(self._grid.model, tuple(parameter.shape), dtype, layout, is_of_model=True)


def counts_of(members: Sequence[Member]) -> list[int]:
    """How many of their elements each rank holds."""
    return [sum(counts) for counts in zip(*(member.counts for member in members))]


def _member(parameter: ShardedTensor, grid: Grid) -> Member:
    layout, shape = get_spec(parameter).layout, tuple(parameter.shape)
    on_model_axis = grid.model.coordinate if grid.model else ()
    counts = [prod(local_shape(layout, shape, (rank, *on_model_axis))) for rank in range(grid.data.size)]
    gathered_shape = local_shape(layout[1:], shape, on_model_axis)
    return Member(
        parameter, layout, gathered_shape, counts, is_split=isinstance(model_placement(parameter), ResolvedShard)
    )
