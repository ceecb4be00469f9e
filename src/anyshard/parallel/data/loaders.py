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
    """The iterable that `lockstep` returns."""

    def __init__(self, loader: Iterable[Batch], context: MeshContext) -> None:
        self._loader = loader
        self._context = context
        self._count_steps()

    def _count_steps(self) -> None:
        """Gathers the loaders' lengths. `len` cannot, because one rank may call it alone, as a progress bar does."""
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
        batches: Iterator[Batch] | None = None
        batch: Batch | None = None
        has_ended = False
        while True:
            with self._context.shared_errors():
                if batches is None:  # made here, so that an error in starting the loader reaches all ranks too
                    batches = iter(self._loader)
                if not has_ended:
                    try:
                        batch = next(batches)
                    except StopIteration:
                        batch, has_ended = None, True
            ranks_with_a_batch = torch.tensor([not has_ended], dtype=torch.int32, device=self._context.device)
            self._context.all_reduce(ranks_with_a_batch)
            if not ranks_with_a_batch:
                return
            yield batch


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
        self._counts = apportion(len(dataset), check_shares(shares, context.size))
        self._rank = context.rank
        self._shuffle = shuffle
        self._seed = seed
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def __len__(self) -> int:
        return self._counts[self._rank]

    def __iter__(self) -> Iterator[int]:
        generator = torch.Generator().manual_seed(self._seed + self._epoch)
        size = sum(self._counts)
        order = torch.randperm(size, generator=generator) if self._shuffle else torch.arange(size)
        # Each sample goes to the rank that is least far through its part, so all move through the order together.
        progress = torch.cat([torch.arange(count, dtype=torch.float64) / count for count in self._counts])
        positions = progress.argsort(stable=True).argsort()
        own_positions = positions.split(self._counts)[self._rank]
        return iter(order[own_positions].tolist())
