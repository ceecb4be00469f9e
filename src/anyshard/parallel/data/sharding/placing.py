"""Replaces a module's parameters by sharded ones, a block at a time, so that no rank needs memory for all of them."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from anyshard.distributed import MeshContext
from anyshard.layout import Box, Layout, ResolvedShard, check_shares, seen_from
from anyshard.parallel.data.buckets import local_part
from anyshard.parallel.data.sharding.initializing import Initializer, Places
from anyshard.parallel.data.sharding.layouts import (
    Grid,
    grid_of,
    is_data_shard,
    layouts_of,
    mark_as_data_shard,
    parts_of,
    present_shares,
)
from anyshard.tensor import (
    ShardedTensor,
    get_spec,
    redistribute_local,
    refuse_optimizers_of,
    scatter,
    spec_of,
    wrap_local,
)

# Takes a parameter's name, its dtype and some of its indices, and returns those elements.
ReadPart = Callable[[str, torch.dtype, Box], Tensor]


@torch.no_grad()
def shard_parameters(
    root: nn.Module, context: MeshContext, shares: Sequence[float] | None, read: ReadPart | None = None
) -> None:
    """Every rank calls this. The values come from `read`, or else are the first rank's.

    Without `read`, what is on the meta device is initialized. Without `shares`, a sharded module keeps its own.
    """
    grid, places = grid_of(root.parameters(), context), Places(root)
    shares = check_shares(shares or present_shares(root), context.size)
    initializer = None if read else Initializer(root, places, context.device)
    parts = deque(parts_of(root))
    with context.reporting_failure():
        while parts:  # each is dropped in turn, and its whole parameters with it
            part = parts.popleft()
            if initializer:
                initializer.initialize(part)
            for block in part.blocks:
                for original, layout in zip(block, layouts_of(block, shares, grid)):
                    name, parameter = places.current(original)
                    if not _has_layout(parameter, layout):
                        parameter = _sharded(name, parameter, layout, grid, read)
                        refuse_optimizers_of([(name, original)])
                    mark_as_data_shard(parameter, shares)
                    places.put(original, parameter)
                    places.forget(original)
    if initializer:
        with context.shared_errors():
            initializer.check()
        root.to(context.device)


def _has_layout(parameter: Tensor, layout: Layout) -> bool:
    return isinstance(parameter, ShardedTensor) and is_data_shard(parameter) and get_spec(parameter).layout == layout


def _sharded(name: str, old: Tensor, layout: Layout, grid: Grid, read: ReadPart | None) -> nn.Parameter:
    shape = tuple(old.shape)
    if read:
        box = [own.ranges() for own in spec_of(grid.both, shape, old.dtype, layout).selection]
        local = read(name, old.dtype, box).to(grid.data.device)
    else:
        local = _own_part(old, layout, grid).clone(memory_format=torch.contiguous_format)
    new = nn.Parameter(wrap_local(local, grid.both, shape, layout, is_of_model=True), old.requires_grad)
    # Marks such as transformers' for a weight that is initialized.
    vars(new).update({key: value for key, value in vars(old).items() if not hasattr(new, key)})
    return new


def _own_part(old: Tensor, layout: Layout, grid: Grid) -> Tensor:
    values = local_part(old).to(grid.data.device)
    if not isinstance(old, ShardedTensor):
        return scatter(values, grid.both, layout, source=(0,) * len(layout))
    if is_data_shard(old):
        return redistribute_local(values, grid.both, tuple(old.shape), get_spec(old).layout, layout)
    assert grid.model is not None and isinstance(layout[0], ResolvedShard)
    return scatter(values, grid.data, (seen_from(layout[0], layout[1:], grid.model.coordinate),), source=(0,))
