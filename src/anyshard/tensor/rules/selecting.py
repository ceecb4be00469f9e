"""Reads and writes some indices of a plain tensor. Periodic ones are moved by strided copies."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from anyshard.layout import Indices, Ranges, Runs, Stripes

_MAX_COPIES = 16  # for one period. More ranges than this are moved by a list of their indices.


def take(tensor: Tensor, dim: int, indices: Indices | Ranges) -> Tensor:
    """Selects these indices of a dim. The result is a view if they are one range."""
    indices, dim = _as_set(indices), dim % tensor.ndim
    if indices.is_one_range:
        return tensor.narrow(dim, indices.span.start, indices.total)
    if not _suits_strides(indices) or (tensor.requires_grad and torch.is_grad_enabled()):
        return tensor.index_select(dim, as_indices(indices, tensor.device))
    result = tensor.new_empty(*tensor.shape[:dim], indices.total, *tensor.shape[dim + 1 :])
    for spread, packed in _matching_views(tensor, result, dim, indices):
        packed.copy_(spread)
    return result


def put(tensor: Tensor, dim: int, indices: Indices, values: Tensor) -> None:
    """Writes `values` to these indices of a dim."""
    if indices.is_one_range:
        take(tensor, dim, indices).copy_(values)
    elif _suits_strides(indices):
        for spread, packed in _matching_views(tensor, values, dim, indices):
            spread.copy_(packed)
    else:
        tensor.index_copy_(dim, as_indices(indices, tensor.device), values)


def take_box(tensor: Tensor, box: Sequence[Indices | Ranges]) -> Tensor:
    """Selects some indices of every dim. The result is a view if each dim's are one range."""
    for dim, indices in enumerate(map(_as_set, box)):
        if indices.total != tensor.shape[dim]:
            tensor = take(tensor, dim, indices)
    return tensor


def put_box(tensor: Tensor, box: Sequence[Indices], values: Tensor) -> None:
    """Writes `values` to some indices of every dim."""
    scattered = [dim for dim, indices in enumerate(box) if not indices.is_one_range]
    for dim, indices in enumerate(box):
        if dim not in scattered:
            tensor = take(tensor, dim, indices)
    if not scattered:
        tensor.copy_(values)
        return
    dim = scattered[0]
    if len(scattered) > 1:
        rows = take(tensor, dim, box[dim])
        others = [box[each] if each in scattered[1:] else Indices.of_slice(0, n) for each, n in enumerate(rows.shape)]
        put_box(rows, others, values)
        values = rows
    put(tensor, dim, box[dim], values)


def _as_set(indices: Indices | Ranges) -> Indices:
    return indices if isinstance(indices, Indices) else Indices.of(indices)


def _suits_strides(indices: Indices) -> bool:
    return indices.is_periodic and sum(len(each.ranges) for each in indices.stripes) <= _MAX_COPIES


def _matching_views(spread: Tensor, packed: Tensor, dim: int, indices: Indices) -> Iterator[tuple[Tensor, Tensor]]:
    """Pairs of views of the same elements: at these indices in `spread`, and end to end in `packed`."""

    def copies(tensor: Tensor, start: int, length: int, step: int, repeat: int) -> Tensor:
        return tensor.narrow(dim, start, (repeat - 1) * step + length).unfold(dim, length, step or 1)

    done = 0
    for each in indices.stripes:
        packed_start, packed_step = done, each.total // each.repeat
        for start, stop in each.ranges:
            yield (
                copies(spread, start, stop - start, each.step, each.repeat),
                copies(packed, packed_start, stop - start, packed_step, each.repeat),
            )
            packed_start += stop - start
        done += each.total


def as_indices(indices: Indices | Ranges, device: torch.device) -> Tensor:
    """Lists every index, as a tensor."""
    indices = _as_set(indices)
    if indices.is_one_range:
        return torch.arange(indices.span.start, indices.span.stop, device=device)
    return torch.cat([_listed(each) for each in indices.stripes]).to(device)


def _listed(stripes: Stripes) -> Tensor:
    starts, stops = torch.tensor(stripes.ranges, device="cpu").T
    lengths = stops - starts
    count = stripes.total // stripes.repeat
    # How far each index is ahead of its position in one copy.
    gaps = (stops - lengths.cumsum(0)).repeat_interleave(lengths, output_size=count)
    return _repeated(torch.arange(count, device="cpu") + gaps, stripes.step, stripes.repeat)


def _repeated(first_copy: Tensor, step: int, repeat: int) -> Tensor:
    return (torch.arange(repeat, device="cpu")[:, None] * step + first_copy).flatten()


def starts_and_owners(runs: Runs, device: torch.device) -> tuple[Tensor, Tensor]:
    """The first index and the rank of every run, with neighbours merged."""
    starts, owners = [torch.tensor([], dtype=torch.int64)], [torch.tensor([-1])]
    done = 0
    for each in runs.stretches:
        starts.append(_repeated(torch.tensor(each.edges[:-1]) + done, each.width, each.repeat))
        owners.append(torch.tensor([rank for rank, _ in each.period]).repeat(each.repeat))
        done += each.size
    all_owners = torch.cat(owners)
    is_new = all_owners.diff() != 0
    return torch.cat(starts)[is_new].to(device), all_owners[1:][is_new].to(device)


def piece_starts(all_runs: Sequence[Runs], device: torch.device) -> Tensor:
    """The first index of a dim, and each at which the owner changes in any of `all_runs`."""
    starts = [starts_and_owners(runs, device)[0] for runs in all_runs]
    return torch.cat([torch.zeros(1, dtype=torch.int64, device=device), *starts]).unique()
