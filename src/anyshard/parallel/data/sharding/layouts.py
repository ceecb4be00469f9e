"""Which parameters are gathered together, and which of their rows each rank holds.

A block's parameters are laid end to end, and that line is cut once for each rank, between two rows. So most
parameters lie on one rank, and the ranks' parts, joined in rank order, are the whole parameters with no copy.
"""

from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import accumulate, pairwise
from typing import NamedTuple

from torch import Tensor, nn
from torch.distributed import get_process_group_ranks
from torch.distributed.device_mesh import DeviceMesh

from anyshard.distributed import Group, MeshContext, context_of
from anyshard.layout import REPLICATE, Layout, ResolvedPlacement, ResolvedShard, Runs, apportion
from anyshard.parallel.data import interop
from anyshard.parallel.data.requests import REQUEST_BITS
from anyshard.tensor import ShardedTensor, get_spec

_MARK = "_data_shares"
_SEQUENCES = (nn.ModuleList, nn.Sequential)


def is_data_shard(tensor: Tensor) -> bool:
    return _MARK in vars(tensor)


def mark_as_data_shard(parameter: Tensor, shares: Sequence[float]) -> None:
    vars(parameter)[_MARK] = shares


def present_shares(module: nn.Module) -> Sequence[float] | None:
    """Those of a module that has been sharded before."""
    return next((vars(each)[_MARK] for each in module.parameters() if is_data_shard(each)), None)


class Part(NamedTuple):
    """A module, with the blocks that its forward pass is expected to read."""

    module: nn.Module
    includes_submodules: bool  # or else these are its own parameters, and its submodules are parts of their own
    blocks: list[list[nn.Parameter]]


def parts_of(root: nn.Module) -> Iterator[Part]:
    """Each largest module that has no sequence of modules in it, as a transformer's layer, and those above them.

    A module comes after its submodules, and a tied parameter only once.
    """
    seen = interop.ignored_tensors(root)
    seen |= {each.weight for each in root.modules() if getattr(each, "sparse", None) is True}  # type: ignore[misc]
    of_batch_norms = batch_norm_parameters(root)
    for module, includes_submodules in _divide(root, is_root=True):
        by_kind = defaultdict(list)
        for parameter in module.parameters(recurse=includes_submodules):
            if parameter not in seen and parameter.ndim:
                seen.add(parameter)
                by_kind[parameter.dtype, parameter in of_batch_norms, _proportions(parameter)].append(parameter)
        # A request has a bit for each parameter of a block.
        blocks = [each[at : at + REQUEST_BITS] for each in by_kind.values() for at in range(0, len(each), REQUEST_BITS)]
        yield Part(module, includes_submodules, blocks)


def batch_norm_parameters(root: nn.Module) -> set[Tensor]:
    """These keep their dtype for computing, as it must be that of the running statistics."""
    norms = [each for each in root.modules() if isinstance(getattr(each, "running_mean", None), Tensor)]
    return {parameter for each in norms for parameter in each.parameters()}


def _proportions(parameter: Tensor) -> frozenset[tuple[int, Fraction]]:
    """How the model's ranks divide it. One cut is fair on all of those only among parameters that are alike."""
    placement = model_placement(parameter)
    if not isinstance(placement, ResolvedShard):
        return frozenset()
    runs = placement.runs
    return frozenset((owner, Fraction(size, runs.size)) for owner, size in runs.local_sizes.items())


def _divide(module: nn.Module, is_root: bool = False) -> Iterator[tuple[nn.Module, bool]]:
    if not is_root and not any(isinstance(each, _SEQUENCES) for each in module.modules()):
        yield module, True
        return
    for child in module.children():
        yield from _divide(child)
    yield module, False


class Grid(NamedTuple):
    """The axis along which the batch is divided, any along which the model is split, and the mesh of both."""

    data: MeshContext
    model: MeshContext | None
    both: MeshContext


def grid_of(parameters: Iterable[Tensor], data: MeshContext) -> Grid:
    """All ranks of `data` call this."""
    split_over: set[Group] = set()
    for parameter in parameters:
        if isinstance(parameter, ShardedTensor):
            groups = get_spec(parameter).context.groups
            if is_data_shard(parameter) and groups[0] is not data.groups[0]:
                raise ValueError("the module is sharded over other ranks already")
            split_over.update(groups[1:] if is_data_shard(parameter) else groups)
    if not split_over:
        return Grid(data, None, data)
    if len(split_over) > 1:
        raise ValueError("a module that is sharded may be split along one other mesh axis, and this one has several")
    groups_of_both = [data.groups[0].process_group, split_over.pop().process_group]
    ranks = data.all_gather_json(get_process_group_ranks(groups_of_both[1]))
    both = DeviceMesh.from_group(groups_of_both, data.device.type, ranks, mesh_dim_names=("data", "model"))
    return Grid(data, context_of(DeviceMesh.from_group(groups_of_both[1], data.device.type)), context_of(both))


def model_placement(parameter: Tensor) -> ResolvedPlacement:
    """What the axis that splits the model does with a parameter."""
    if not isinstance(parameter, ShardedTensor):
        return REPLICATE
    placements = get_spec(parameter).layout[1:] if is_data_shard(parameter) else get_spec(parameter).layout
    return placements[0] if placements else REPLICATE


def layouts_of(block: Sequence[Tensor], shares: Sequence[float], grid: Grid) -> list[Layout]:
    """The layout of each parameter of a block, on the mesh of both axes."""
    starts = [0, *accumulate(parameter.numel() for parameter in block)]
    cuts = [0, *accumulate(apportion(starts[-1], shares))]
    layouts: list[Layout] = []
    for parameter, start in zip(block, starts):
        count = len(parameter)
        if parameter.numel():
            edges = [min(count, max(0, round((cut - start) * count / parameter.numel()))) for cut in cuts]
            rows = [stop - first for first, stop in pairwise(edges)]
        else:
            rows = list(apportion(count, shares))
        placement = model_placement(parameter)
        has_split_rows = isinstance(placement, ResolvedShard) and placement.dim == 0 and count > 0
        runs = _within_each_part(placement.runs, rows) if has_split_rows else Runs.from_sizes(rows)  # type: ignore[union-attr]
        layouts.append((ResolvedShard(0, runs), placement) if grid.model else (ResolvedShard(0, runs),))
    return layouts


def _within_each_part(split: Runs, rows: Sequence[int]) -> Runs:
    """Divides each model rank's rows in the proportions of `rows`. One cut for all would leave some ranks nothing."""
    left = {owner: deque(enumerate(apportion(size, rows))) for owner, size in split.local_sizes.items()}
    runs = []
    for owner, length in split.expanded():
        while length:
            rank, count = left[owner].popleft()
            if count > length:
                left[owner].appendleft((rank, count - length))
            runs.append((rank, min(count, length)))
            length -= min(count, length)
    return Runs.of(runs)
