"""The weighted mean that `model.backward` takes over the micro-batches of one step.

A mean's total count is known only at the last micro-batch. So `.grad` holds the mean so far, and is rescaled as the
count grows. Each further mean of the loss has its own count, and so its own buffer, as has what `.grad` held before.
"""

from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.parallel.data.buckets import local_part
from anyshard.parallel.data.loss_weights import Key, RankLoss, Totals, Weights

Addends = Callable[[], Iterator[tuple[Tensor, Tensor]]]  # gives each parameter with this rank's part of its gradient


class MicroBatchMean:
    """Every rank makes the same calls, whether or not it has a loss."""

    def __init__(self) -> None:
        self.totals = Totals()
        self._in_grad: Key | None = None  # None stands for what `.grad` held before, which is never rescaled
        self._set_aside: dict[Key | None, dict[Tensor, Tensor]] = {}
        self._versions: dict[Tensor, int] = {}  # of each parameter's gradient, after the last micro-batch

    @torch.no_grad()
    def add(self, losses: Sequence[RankLoss], averages: bool, addends: Addends) -> Weights:
        """As `Totals.add`. It shrinks the earlier micro-batches' gradients to their new weights."""
        if self.totals.is_to_be_merged(losses):
            merged = self.totals.merge()
            self.select(merged, addends)
            self._join([key for key in self._set_aside if key is not None], addends)
        before = {key: self.totals.divisor(key) for key in self.totals.counts}
        weights = self.totals.add(losses, averages)
        for key, divisor in before.items():
            if (factor := divisor / self.totals.divisor(key)) != 1:
                held = dict(addends()) if key == self._in_grad else self._set_aside.get(key, {})
                for values in held.values():
                    values.mul_(factor)
        return weights

    @torch.no_grad()
    def select(self, key: Key | None, addends: Addends) -> None:
        """Makes `.grad` hold one mean's gradient alone."""
        if key == self._in_grad:
            return
        self._set_aside[self._in_grad] = aside = {}
        for parameter, values in addends():
            if values.any():
                aside[parameter] = values.clone()
                values.zero_()
        self._join([key], addends)
        self._in_grad = key

    def finish(self, addends: Addends) -> None:
        """Makes `.grad` hold the sum of all, once the counts are complete."""
        self._join(list(self._set_aside), addends)

    @torch.no_grad()
    def _join(self, keys: Sequence[Key | None], addends: Addends) -> None:
        for key in keys:
            if aside := self._set_aside.pop(key, None):
                for parameter, values in addends():
                    if parameter in aside:
                        values.add_(aside[parameter])

    def remember_gradients(self, parameters: Sequence[Tensor]) -> None:
        self._versions = {each: _torch.version(each.grad) for each in parameters if each.grad is not None}

    def was_cleared(self) -> bool:
        """Whether `zero_grad` has dropped the micro-batches. A rank that had no gradients cannot tell."""
        left = {each: each.grad for each in self._versions if each.grad is not None}
        if len(left) < len(self._versions):
            return not left
        was_written = any(_torch.version(grad) != self._versions[each] for each, grad in left.items())
        return was_written and not any(local_part(grad).any() for grad in left.values())
