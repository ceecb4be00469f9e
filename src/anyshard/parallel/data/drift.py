"""Notices when the ranks no longer update their parameters alike."""

import functools
import math
import weakref
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from anyshard.distributed import MeshContext
from anyshard.parallel.data.buckets import local_part

_PERIOD = 4  # reductions from one check to the next
_SAMPLED = 32  # elements of each parameter
# Of an element's own change. Unlike CPUs round an update differently, and that is no drift.
_TOLERANCE = 0.01
_ADVICE = (
    "Every rank must take the same optimizer steps: check that schedules do not depend on a rank's own loss or "
    "number of batches, and that all ranks load the same checkpoint"
)

_watches: "weakref.WeakSet[DriftWatch]" = weakref.WeakSet()


class DriftWatch:
    """Compares samples of replicated parameters. Shards have no twins, so for those it compares learning rates."""

    def __init__(self, context: MeshContext, replicated: Mapping[str, Tensor], sharded: set[Tensor]) -> None:
        self._context, self._replicated, self._sharded = context, replicated, sharded
        self._reductions = 0
        self._earlier = self._sample()[0]
        self._steps, self._rates = 0, list[float]()
        if sharded:
            _watches.add(self)
            _watch_optimizers()

    def note_step(self, optimizer: torch.optim.Optimizer) -> None:
        if groups := [group for group in optimizer.param_groups if not self._sharded.isdisjoint(group["params"])]:
            self._steps += 1
            self._rates = [float(group.get("lr") or 0) for group in groups]

    def check(self) -> None:
        """All ranks call this before each reduction. Every few times it compares them, and raises on all."""
        if self._context.size > 1 and self._reductions % _PERIOD == 1:
            if self._sharded:
                self._compare_optimizers()
            if self._replicated:
                self._compare_samples()
        self._reductions += 1

    def _compare_optimizers(self) -> None:
        (steps, rates), *others = self._context.all_gather_json([self._steps, self._rates])
        self._steps = 0
        for rank, (its_steps, its_rates) in enumerate(others, 1):
            are_close = map(functools.partial(math.isclose, rel_tol=1e-6), rates, its_rates)
            if its_steps != steps or not all(are_close):
                raise RuntimeError(
                    f"the ranks are drifting apart: rank 0 has just taken {steps} step(s) with learning rates {rates}, "
                    f"and rank {rank} {its_steps} with {its_rates}. {_ADVICE}"
                )

    def _sample(self) -> tuple[Tensor, list[int]]:
        """Returns the samples end to end, and their sizes."""
        samples = []
        for parameter in self._replicated.values():
            flat = local_part(parameter).flatten()
            samples.append(flat[:: len(flat) // _SAMPLED | 1].real.to(self._context.device, torch.float64))
        return torch.cat(samples) if samples else torch.empty(0), [len(each) for each in samples]

    def _compare_samples(self) -> None:
        values, sizes = self._sample()
        both = torch.stack([values, values - self._earlier])
        extremes = torch.stack([both, -both])
        self._context.all_reduce(extremes, "max")
        size, change = extremes.amax(0)
        allowed = _TOLERANCE * change + 4 * torch.finfo(torch.float32).eps * size
        differs = (extremes.sum(0) > allowed).all(0)
        if differs.any():
            for (name, parameter), own, moved in zip(
                self._replicated.items(), differs.split(sizes), change.split(sizes)
            ):
                # In 16 bits, one rounding that falls the other way is more than the tolerance.
                if own.sum() > max(moved.count_nonzero() / 4, 2 if parameter.element_size() < 4 else 0):
                    raise RuntimeError(f"the ranks' copies of {name} have drifted apart. {_ADVICE}")
        self._earlier = values


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(_after_step)


def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    for watch in _watches:
        watch.note_step(optimizer)
