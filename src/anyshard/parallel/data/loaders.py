"""Gives each rank its own samples, and keeps ranks with fewer batches in step."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import suppress
from typing import Generic, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Sampler

from anyshard.comm import MeshContext, context_of
from anyshard.layout import apportion, check_shares

Batch = TypeVar("Batch")


def lockstep(loader: Iterable[Batch], mesh: DeviceMesh) -> "_Lockstep[Batch]":
    """The loader's batches, then None until every rank's loader has ended. If one raises, all do.

    Like a loader, the result serves many epochs. Its `len` is the number of steps, which is the same on all ranks.
    """
    return _Lockstep(loader, context_of(mesh))


class _Lockstep(Generic[Batch]):
    def __init__(self, loader: Iterable[Batch], context: MeshContext) -> None:
        self._loader, self._context = loader, context
        self._count_steps()

    def _count_steps(self) -> None:
        """Not in `len`, which one rank may call alone, as a progress bar does."""
        length = None
        with self._context.shared_errors(), suppress(TypeError, NotImplementedError):
            length = len(self._loader)  # type: ignore[arg-type]
        self._lengths = self._context.all_gather_json(length)

    def __len__(self) -> int:
        if None in self._lengths:
            raise TypeError(f"the loader of rank {self._lengths.index(None)} has no length")
        return max(self._lengths)

    def __iter__(self) -> Iterator[Batch | None]:
        self._count_steps()
        context, batches, end = self._context, None, object()
        batch: object = None
        while True:
            with context.shared_errors():
                if batch is not end:
                    batch = next(batches := iter(self._loader) if batches is None else batches, end)
            context.all_reduce(has_more := torch.tensor([batch is not end], dtype=torch.int32, device=context.device))
            if not has_more:
                return
            yield None if batch is end else batch  # type: ignore[misc]


class ShardSampler(Sampler[int]):
    """This rank's part of a dataset. Over all ranks every sample comes exactly once: none is added or dropped.

    Parts are in proportion to `shares`. Call `set_epoch` before each epoch for a new order.
    """

    def __init__(
        self,
        dataset: Sized,
        mesh: DeviceMesh,
        shares: Sequence[float] | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
    ) -> None:
        context = context_of(mesh)
        described = {"length": len(dataset), "shares": repr(shares), "shuffle": shuffle, "seed": seed}
        context.require_same_entries("the sampler", described)
        self._counts, self._rank = apportion(len(dataset), check_shares(shares, context.size)), context.rank
        self._shuffle, self._seed, self._epoch = shuffle, seed, 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._counts[self._rank]

    def __iter__(self) -> Iterator[int]:
        generator, size = torch.Generator().manual_seed(self._seed + self._epoch), sum(self._counts)
        order = torch.randperm(size, generator=generator) if self._shuffle else torch.arange(size)
        # Dealt out in turns, so that the ranks move through the order together.
        progress = torch.cat([torch.arange(count, dtype=torch.float64) / count for count in self._counts])
        places = progress.argsort(stable=True).argsort()
        return iter(order[places.split(self._counts)[self._rank]].tolist())
