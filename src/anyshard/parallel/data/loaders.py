"""Keeps ranks with fewer batches in step with the others."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from typing import Any, Generic, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.data import RandomSampler

from anyshard.distributed import MeshContext, context_of
from anyshard.parallel.data.requests import serve_others
from anyshard.parallel.data.shard_sampler import ShardSampler, count_deliveries

Batch = TypeVar("Batch")


def lockstep(loader: Iterable[Batch], mesh: DeviceMesh) -> "_Lockstep[Batch]":
    """The loader's batches, then None until every rank's loader has ended. If one raises, all do.

    Like a loader, the result serves many epochs. Its `len` is the number of steps, which is the same on all ranks.
    Its state dict says how far the epoch has come.
    """
    return _Lockstep(loader, context_of(mesh))


class _Lockstep(Generic[Batch]):
    """The iterable that `lockstep` returns."""

    def __init__(self, loader: Iterable[Batch], context: MeshContext) -> None:
        self._loader = loader
        self._context = context
        self._sampler, self._draws_per_batch = _sampler_of(loader)
        self._steps = 0  # that have been yielded in this epoch
        self._steps_to_skip = 0  # as the next epoch begins, by a loader that cannot do so itself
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

    def state_dict(self) -> dict[str, Any]:
        if self._sampler is not None:
            return {"version": 1, "sampler": self._sampler.state_dict()}
        return {"version": 1, "ranks": self._context.size, "steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """The next iteration goes on after the last batch that had been yielded."""
        if state["version"] > 1:
            raise ValueError("this state of a loader was saved by a newer anyshard")
        if ("sampler" in state) != (self._sampler is not None):
            raise ValueError("only one of the saved loader and this one has a ShardSampler")
        if self._sampler is not None:
            self._sampler.load_state_dict(state["sampler"])
        elif state["ranks"] != self._context.size:
            raise ValueError(
                f"the loader was saved on {state['ranks']} rank(s), and cannot tell which samples those had: to resume "
                f"on {self._context.size}, it must be a DataLoader with a ShardSampler"
            )
        elif state["steps"] and isinstance(getattr(self._loader, "sampler", None), RandomSampler):
            raise ValueError("a loader that shuffles would have another order this time: give it a ShardSampler")
        else:
            self._steps = self._steps_to_skip = state["steps"]

    def __iter__(self) -> Iterator[Batch | None]:
        self._serve_others()
        self._count_steps()
        self._steps, self._steps_to_skip = self._steps_to_skip, 0
        batches: Iterator[Batch] | None = None
        batch: Batch | None = None
        has_ended = False
        while True:
            with self._context.shared_errors():
                if batches is None:  # made here, so that an error in starting the loader reaches all ranks too
                    batches = islice(self._loader, self._steps, None)
                if not has_ended:
                    try:
                        batch = next(batches)
                    except StopIteration:
                        batch, has_ended = None, True
            if not self._count_step(has_batch=not has_ended):
                self._steps = 0
                return
            yield batch
            self._serve_others()

    def _count_step(self, has_batch: bool) -> bool:
        """Returns whether any rank has a batch."""
        draws = torch.zeros(self._context.size, dtype=torch.int64, device=self._context.device)
        draws[self._context.rank] = self._draws_per_batch * has_batch
        self._context.all_reduce(draws)
        if self._sampler is not None:  # which itself runs ahead, when the loader has workers
            count_deliveries(self._sampler, draws.tolist())
        self._steps += bool(draws.any())
        return bool(draws.any())

    def _serve_others(self) -> None:
        """A rank that has had no batch still holds its share of a model that the others may be running."""
        if len(self._context.shape) == 1:
            serve_others(self._context)


def _sampler_of(loader: Any) -> tuple[ShardSampler | None, int]:
    """A DataLoader's ShardSampler, and how many of its items make a batch."""
    batcher = getattr(loader, "batch_sampler", None)
    if not getattr(loader, "in_order", True):
        return None, 1
    if isinstance(getattr(batcher, "sampler", None), ShardSampler) and hasattr(batcher, "batch_size"):
        return batcher.sampler, batcher.batch_size  # type: ignore[union-attr]
    found = (each for each in (loader, batcher, getattr(loader, "sampler", None)) if isinstance(each, ShardSampler))
    return next(found, None), 1
