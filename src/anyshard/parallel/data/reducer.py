"""Turns the ranks' gradients into their weighted mean, while the backward pass runs.

Between reductions the buckets hold this rank's weighted mean so far. A reducing pass starts by exchanging
the weights, so that each gradient is scaled once, on its way into its bucket.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from anyshard import _torch
from anyshard.comm import MeshContext
from anyshard.parallel.data.buckets import Gradient, local_part, make_buckets


class Reducer:
    def __init__(
        self, parameters: Sequence[Tensor], context: MeshContext, averages: bool, on_gradient: Callable[[], None]
    ) -> None:
        """`on_gradient` is a bound method that calls `begin`, unless a pass has begun."""
        self._context, self._averages, self._on_gradient = context, averages, weakref.WeakMethod(on_gradient)
        self.parameters = set(parameters)
        self._buckets = make_buckets(parameters)
        self._gradients = [gradient for bucket in self._buckets for gradient in bucket.gradients]
        # An accumulator lives, and keeps its hooks, only while something holds it.
        self._nodes = [_accumulator(each.parameter) for each in self._gradients]
        hooks = [node.register_prehook(partial(_arrive, weakref.ref(self), i)) for i, node in enumerate(self._nodes)]
        self.close = weakref.finalize(self, _remove, hooks)
        self._reset()

    def _reset(self) -> None:
        self._weight = 0.0  # this rank's, since the last reduction
        self._loss = 0.0
        self._scale, self._reduces, self._overlaps, self._next_bucket = 0.0, False, False, 0
        self._is_accumulating = False
        self._versions: list[int] = []  # of the gradients, after the last pass
        self._earlier: dict[Gradient, Tensor] = {}  # what `.grad` held before, which is equal on all ranks
        self._late: dict[Gradient, Tensor] = {}  # what came after its bucket had left
        for gradient in self._gradients:
            gradient.is_used = gradient.holds_value = False

    @torch.no_grad()
    def take_over(self, old: "Reducer") -> None:
        """Keeps the passes that another reducer had not yet reduced."""
        if not old._is_accumulating or old._was_cleared():
            return
        before = {gradient.parameter: gradient for gradient in old._gradients}
        self._set_earlier_aside([each for each in self._gradients if each.parameter not in before])
        for gradient in self._gradients:
            if previous := before.get(gradient.parameter):
                gradient.is_used = previous.is_used
                if previous in old._earlier:
                    self._earlier[gradient] = old._earlier[previous]
                if previous.holds_value:
                    gradient.add(previous.view.to(gradient.view), 1.0)
                    gradient.publish()
        self._weight, self._loss = old._weight, old._loss
        self._is_accumulating, self._versions = True, self._grad_versions()

    def begin(self, weight: float, loss: float, reduces: bool, overlaps: bool, always_counts: bool = False) -> float:
        """Starts a backward pass, and returns the loss of all passes and ranks. A NaN weight is unknown.

        With `always_counts`, a rank of weight 0 adds its gradients as if its weight were 1.
        """
        if self._is_accumulating and self._was_cleared():
            self._reset()
        before, self._weight = self._weight, self._weight + weight
        if weight:
            self._loss += loss * weight if self._averages else loss
        total, losses = self._weight, self._loss
        if reduces:
            mine = torch.tensor([total, losses], dtype=torch.float64, device=self._context.device)
            self._context.all_reduce(mine)
            total, losses = mine.tolist()
            if math.isnan(total):
                self.abandon()
                raise UnknownWeight
        whole = (total or 1.0) if self._averages else 1.0
        self._scale = ((weight if self._averages else bool(weight)) or always_counts) / whole
        self._reduces, self._overlaps, self._next_bucket = reduces, reduces and overlaps, 0
        if not self._is_accumulating:
            self._set_earlier_aside(self._gradients)
        for bucket in self._buckets:
            bucket.missing = sum(gradient.parameter.requires_grad for gradient in bucket.gradients)
            if self._is_accumulating and self._averages:
                bucket.flat.mul_((before or 1.0) / whole)
        for gradient in self._gradients:
            gradient.has_arrived = False
        return losses / whole

    def _was_cleared(self) -> bool:
        """Whether `zero_grad` has dropped the passes that were waiting for a reduction."""
        used = [gradient for gradient in self._gradients if gradient.is_used]
        if not used or any(gradient.parameter.grad is None for gradient in used):
            return bool(used) and all(gradient.parameter.grad is None for gradient in used)
        return self._versions != self._grad_versions() and not any(gradient.view.any() for gradient in used)

    def _grad_versions(self) -> list[int]:
        return [_torch.version(each.parameter.grad) for each in self._gradients if each.parameter.grad is not None]

    def _set_earlier_aside(self, gradients: list[Gradient]) -> None:
        for gradient in gradients:
            if (grad := gradient.parameter.grad) is None:
                continue
            gradient.is_used, values = True, local_part(grad)
            if self._context.rank > 0:  # one rank adds it for all
                continue
            if self._reduces:
                gradient.view.copy_(values)
                gradient.holds_value = True
            elif values.any():
                self._earlier[gradient] = values.clone()

    @torch.no_grad()
    def _take(self, gradient: Gradient, grad: Tensor) -> None:
        if self._scale:
            values = local_part(grad).to_dense()
            if self._is_accumulating and gradient.parameter.grad is None and gradient.bucket.wait is None:
                gradient.holds_value = False
            if gradient.bucket.wait is None:
                gradient.add(values, self._scale)
            else:  # reentrant checkpointing delivers a shared parameter's gradient in parts
                self._late[gradient] = values * self._scale + self._late.get(gradient, 0)
            gradient.is_used = True
            gradient.publish()
        gradient.bucket.missing -= not gradient.has_arrived
        gradient.has_arrived = True
        if self._overlaps:
            self._send(only_complete=True)

    def _send(self, only_complete: bool) -> None:
        """Buckets leave in one order on all ranks, whatever order their gradients come in."""
        for bucket in self._buckets[self._next_bucket :]:
            if only_complete and bucket.missing > 0:
                return
            for gradient in bucket.gradients:
                if not gradient.holds_value:
                    gradient.view.zero_()
                if gradient in self._earlier:
                    gradient.view.add_(self._earlier.pop(gradient))
            bucket.wait = self._context.groups[0].start_sum(bucket.flat)
            self._next_bucket += 1

    @torch.no_grad()
    def finish(self, is_weight_wrong: bool) -> None:
        if not self._reduces:
            self._is_accumulating, self._versions = True, self._grad_versions()
            self._weight = math.nan if is_weight_wrong else self._weight
            return
        self._send(only_complete=False)
        self._wait()
        marks = [[each.is_used, each in self._late] for each in self._gradients] + [[is_weight_wrong, False]]
        counts = torch.tensor(marks, dtype=torch.int32, device=self._context.device)
        self._context.all_reduce(counts)
        *everyones, (is_any_wrong, _) = counts.tolist()
        if is_any_wrong:
            self.abandon()
            raise UnknownWeight
        for gradient, (users, latecomers) in zip(self._gradients, everyones):
            if latecomers:
                self._context.all_reduce(late := torch.zeros_like(gradient.view).add_(self._late.get(gradient, 0)))
                gradient.view.add_(late)
            if users:
                gradient.publish()
        self._reset()

    def _wait(self) -> None:
        for bucket in self._buckets:
            wait, bucket.wait = bucket.wait, None
            if wait:
                wait()

    def abandon(self) -> None:
        """Drops gradients that can no longer be right."""
        self._wait()
        for gradient in self._gradients:
            gradient.parameter.grad = None
        self._reset()


class UnknownWeight(ValueError):
    def __str__(self) -> str:
        return (
            "on some rank the weight is negative or not finite, or the rows behind the loss cannot be told from "
            "the model's inputs: call "
            "model.backward(loss, weight=...) with the number of items that the loss is a mean of"
        )


def _accumulator(parameter: Tensor) -> Any:
    was_trained = parameter.requires_grad
    node = get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(was_trained)
    return node


def _remove(hooks: list[Any]) -> None:
    for hook in hooks:
        hook.remove()


def _arrive(owner: "weakref.ref[Reducer]", index: int, grads: tuple[Any, ...]) -> tuple[None] | None:
    """Takes the gradient in autograd's place, which saves a pass over it."""
    reducer = owner()
    if reducer is None or grads[0] is None or (on_gradient := reducer._on_gradient()) is None:
        return None
    on_gradient()
    reducer._take(reducer._gradients[index], grads[0])
    return (None,)
