"""Gives each rank its own samples, and remembers which of an epoch's have been used."""

from collections.abc import Callable, Iterator, Sequence, Sized
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import Sampler

from anyshard import _torch
from anyshard.distributed import context_of
from anyshard.layout import apportion, check_shares

_STATE_VERSION = 1


class ShardSampler(Sampler[Any]):
    """This rank's part of a dataset. Over all ranks every sample comes exactly once: none is added or dropped.

    Parts are in proportion to `shares`. Call `set_epoch` before each epoch for a new order. With `batch_size`,
    which counts all ranks' samples, it is a batch sampler, and each step has the same samples on any ranks.
    """

    def __init__(
        self,
        dataset: Sized,
        mesh: DeviceMesh,
        shares: Sequence[float] | None = None,
        *,
        shuffle: bool = True,
        seed: int = 0,
        batch_size: int | None = None,
    ) -> None:
        _torch.watch_prefetching_loaders()
        context = context_of(mesh)
        self._mesh, self._rank = mesh, context.rank  # a context could not be pickled
        self._order_settings = {"length": len(dataset), "shuffle": shuffle, "seed": seed}
        described = self._order_settings | {"shares": repr(shares), "batch_size": batch_size}
        context.require_same_entries("the sampler", described)
        if batch_size is not None and (type(batch_size) is not int or batch_size < 1):
            raise ValueError(f"batch_size must be a whole number of at least 1, not {batch_size!r}")
        self._size, self._shuffle, self._seed, self._batch_size = len(dataset), shuffle, seed, batch_size
        self._shares = check_shares(shares, context.size)
        self.epoch = 0
        self._start_from(None, resumes=False)

    def _start_from(self, used: Tensor | None, resumes: bool) -> None:
        self._used = used  # by place in the epoch's order, before this iteration. None stands for none.
        self._resumes = resumes  # whether the next iteration leaves those out
        self._drawn = 0  # the items that this rank has yielded
        self._count_yielded: Callable[[], int] | None = None  # how many a DataLoader has, if its workers draw ahead
        self._delivered: list[int] | None = None  # each rank's items that `lockstep` has passed on

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch or not self._resumes:
            self._start_from(None, resumes=False)
        self.epoch = epoch

    def __len__(self) -> int:
        """That of a whole epoch, also in one that is resumed."""
        rank = self._rank
        if self._batch_size is None:
            return apportion(self._size, self._shares)[rank]
        full, last = self._batch_parts(self._size)
        return self._size // self._batch_size * bool(full[rank]) + bool(last[rank])

    def __iter__(self) -> Iterator[Any]:
        # A generator, as a DataLoader with workers calls `iter` twice and drops the first result.
        self._start_from(self._used if self._resumes else None, resumes=False)
        self._count_yielded = _torch.progress_of_prefetching_loader(self)
        generator = torch.Generator().manual_seed(self._seed + self.epoch)
        order = torch.randperm(self._size, generator=generator) if self._shuffle else torch.arange(self._size)
        own = order[self._places()[self._rank]]
        items = own.tolist() if self._batch_size is None else map(Tensor.tolist, self._batches_of(own))
        for item in items:
            self._drawn += 1
            yield item

    def _batch_parts(self, count: int) -> tuple[Sequence[int], Sequence[int]]:
        """Each rank's number of samples in a full batch, and in the short one that ends `count` samples."""
        assert self._batch_size is not None
        full = apportion(self._batch_size, self._shares)
        return full, apportion(count % self._batch_size, full)

    def _item_size(self, rank: int) -> int:
        return 1 if self._batch_size is None else self._batch_parts(0)[0][rank]

    def _batches_of(self, own: Tensor) -> Sequence[Tensor]:
        return own.split(self._item_size(self._rank)) if len(own) else []

    def _places(self) -> Sequence[Tensor]:
        """For each rank, the places in the epoch's order of the samples that it has in this iteration."""
        left = torch.arange(self._size) if self._used is None else (~self._used).nonzero().flatten()
        if self._batch_size is None:
            counts = apportion(len(left), self._shares)
            # Each sample goes to the rank that is least far through its part, so all move through the order together.
            progress = torch.cat([torch.arange(count, dtype=torch.float64) / count for count in counts])
            return left[progress.argsort(stable=True).argsort()].split(counts)
        full, last = map(list, self._batch_parts(len(left)))
        in_full, in_last = left.split([len(left) - sum(last), sum(last)])
        by_rank = zip(in_full.view(-1, self._batch_size).split(full, dim=1), in_last.split(last))
        return [torch.cat([batches.flatten(), rest]) for batches, rest in by_rank]

    def state_dict(self) -> dict[str, Any]:
        """The epoch, and the samples that all ranks have had of it. Unless `lockstep` runs it, all ranks call this."""
        used = torch.zeros(self._size, dtype=torch.bool) if self._used is None else self._used.clone()
        if not self._resumes:
            counts = self._delivered or self._gather_counts()
            for rank, (places, count) in enumerate(zip(self._places(), counts)):
                used[places[: count * self._item_size(rank)]] = True
        progress = {"epoch": self.epoch, "used": np.packbits(used.numpy()).tobytes()}
        return {"version": _STATE_VERSION} | self._order_settings | progress

    def _gather_counts(self) -> list[int]:
        context = context_of(self._mesh)
        with context.shared_errors():
            count = self._drawn if self._count_yielded is None else self._count_yielded()
        return context.all_gather_json(count)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_count_yielded": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _torch.watch_prefetching_loaders()
        vars(self).update(state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next iteration divides the rest of that epoch among this sampler's ranks."""
        if state["version"] > _STATE_VERSION:
            raise ValueError("this state of a sampler was saved by a newer anyshard")
        for name, value in self._order_settings.items():
            if state[name] != value:
                raise ValueError(f"the sampler was saved with {name} {state[name]}, and this one has {value}")
        self.epoch = state["epoch"]
        used = np.unpackbits(np.frombuffer(state["used"], np.uint8), count=self._size)
        self._start_from(torch.from_numpy(used).bool(), resumes=True)


def count_deliveries(sampler: ShardSampler, items: Sequence[int]) -> None:
    """Tells a sampler that each rank has got this many more of its items."""
    earlier = sampler._delivered or [0] * len(items)
    sampler._delivered = [before + more for before, more in zip(earlier, items)]
