"""Turns the ranks' gradients into their weighted mean, while the backward pass runs.

Between reductions the buckets hold this rank's weighted mean so far. A reducing pass starts by exchanging
the weights, so that each gradient is scaled once, on its way into its bucket.
"""

import math
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import NoReturn

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

from anyshard import _torch
from anyshard.comm import MeshContext
from anyshard.parallel.data import sparse
from anyshard.parallel.data.buckets import Slot, accumulator_of, local_part, make_buckets
from anyshard.parallel.data.sharding.gradients import ShardedGradients


class Reducer:
    """Collects the parameters' gradients in buckets as autograd delivers them, and all-reduces the buckets.

    Each backward pass lies between a call to `begin` and one to `finish`. A pass that does not reduce only
    accumulates, and the next one that does reduce includes it.
    """

    def __init__(
        self,
        parameters: Sequence[Tensor],
        context: MeshContext,
        averages: bool,
        on_gradient: Callable[[], None],
        sharded: ShardedGradients,
    ) -> None:
        """`on_gradient` is a bound method that runs before each gradient, and calls `begin` if no pass has begun.

        `sharded` has the gradients of the parameters that are not among these, and gets the same weights.
        """
        self._sharded = sharded
        self._context = context
        self._averages = averages
        self._on_gradient = weakref.WeakMethod(on_gradient)
        self.parameters = set(parameters)
        self._buckets = make_buckets(parameters)
        self._slots = [slot for bucket in self._buckets for slot in bucket.slots]
        # An accumulator lives, and keeps its hooks, only while something holds it.
        self._accumulators = [accumulator_of(slot.parameter) for slot in self._slots]
        hooks = [
            node.register_prehook(partial(_gradient_hook, weakref.ref(self), index))
            for index, node in enumerate(self._accumulators)
        ]
        self.close = weakref.finalize(self, _remove_hooks, hooks)
        self._reset()

    def _reset(self) -> None:
        # This rank's passes since the last reduction.
        self._weight = 0.0
        self._loss = 0.0  # weighted, if the reducer averages
        self._is_accumulating = False  # whether the buckets hold passes that have not been reduced
        self._versions: list[int] = []  # of the gradients, after the last pass
        self._earlier: dict[Slot, Tensor] = {}  # what `.grad` held before, which is equal on all ranks
        for slot in self._slots:
            slot.is_used = slot.holds_value = slot.is_sparse = False
        # The current pass.
        self._scale = 0.0  # the factor for each gradient that arrives
        self._reduces = False
        self._overlaps = False  # whether buckets are sent while the pass still runs
        self._next_bucket = 0
        self._late: dict[Slot, Tensor] = {}  # what arrived after its bucket was sent

    @torch.no_grad()
    def take_over(self, old: "Reducer") -> None:
        """Keeps the passes that another reducer had not yet reduced."""
        if not old._is_accumulating or old._was_cleared():
            return
        old_slots = {slot.parameter: slot for slot in old._slots}
        self._keep_earlier_gradients([slot for slot in self._slots if slot.parameter not in old_slots])
        for slot in self._slots:
            old_slot = old_slots.get(slot.parameter)
            if old_slot is None:
                continue
            slot.is_used, slot.is_sparse = old_slot.is_used, old_slot.is_sparse
            if old_slot in old._earlier:
                self._earlier[slot] = old._earlier[old_slot]
            if old_slot.holds_value:
                slot.add(old_slot.view.to(slot.view), 1.0)
                slot.publish()
        self._weight = old._weight
        self._loss = old._loss
        self._is_accumulating = True
        self._versions = self._grad_versions()

    def forget_cleared_passes(self) -> None:
        """Follows a `zero_grad` that came while passes were waiting for a reduction. Call it before `begin`."""
        if self._is_accumulating and self._was_cleared():
            self._reset()
            self._sharded.forget_waiting()

    def begin(self, weight: float, loss: float, *, reduces: bool, overlaps: bool, always_counts: bool) -> float:
        """Starts a backward pass, and returns the loss of all passes and ranks. A NaN weight is unknown.

        With `always_counts`, a rank of weight 0 adds its gradients as if its weight were 1.
        """
        earlier_weight = self._weight
        self._weight += weight
        if weight:
            self._loss += loss * weight if self._averages else loss
        total_weight, total_loss = self._sum_over_ranks() if reduces else (self._weight, self._loss)
        divisor = total_weight if self._averages and total_weight else 1.0

        self._scale = self._effective_weight(weight, always_counts) / divisor
        self._sharded.begin(self._effective_weight(weight, always_counts), divisor if reduces else None)
        self._reduces = reduces
        self._overlaps = reduces and overlaps
        if not self._is_accumulating:
            self._keep_earlier_gradients(self._slots)
        elif self._averages:  # the buckets hold a mean over the earlier weight, which must become one over the total
            for bucket in self._buckets:
                bucket.flat.mul_((earlier_weight or 1.0) / divisor)
        self._expect_gradients()
        return total_loss / divisor

    def _sum_over_ranks(self) -> tuple[float, float]:
        """Returns the weight and the loss of all ranks. If any rank's weight is unknown, all raise."""
        totals = torch.tensor([self._weight, self._loss], dtype=torch.float64, device=self._context.device)
        self._context.all_reduce(totals)
        weight, loss = totals.tolist()
        if math.isnan(weight):
            self.abandon()
            raise UnknownWeight
        return weight, loss

    def _effective_weight(self, weight: float, always_counts: bool) -> float:
        """Returns how much a pass's gradients count. In a sum, all passes that count at all count alike."""
        if weight == 0:
            return 1.0 if always_counts else 0.0
        return weight if self._averages else 1.0

    def _expect_gradients(self) -> None:
        self._next_bucket = 0
        for bucket in self._buckets:
            bucket.missing = sum(1 for slot in bucket.slots if slot.parameter.requires_grad)
        for slot in self._slots:
            slot.has_arrived = False

    def _was_cleared(self) -> bool:
        """Whether `zero_grad` has dropped the passes that were waiting for a reduction."""
        grads = self._waiting_gradients()
        set_to_none = [grad is None for grad in grads]
        if any(set_to_none):
            return all(set_to_none)
        was_written = bool(grads) and self._versions != self._grad_versions()
        return was_written and not any(local_part(grad).any() for grad in grads if grad is not None)

    def _waiting_gradients(self) -> list[Tensor | None]:
        used = [slot.parameter for slot in self._slots if slot.is_used]
        return [parameter.grad for parameter in (*used, *self._sharded.waiting)]

    def _grad_versions(self) -> list[int]:
        return [_torch.version(grad) for grad in self._waiting_gradients() if grad is not None]

    def _keep_earlier_gradients(self, slots: list[Slot]) -> None:
        """Arranges for what `.grad` holds already to be added, unscaled, to the result of the next reduction."""
        for slot in slots:
            grad = slot.parameter.grad
            if grad is None:
                sparse.forget_rows(slot.parameter)
                continue
            slot.is_used = True
            values = local_part(grad).to_dense()
            if self._context.rank > 0:  # one rank adds it for all
                continue
            if self._reduces:
                slot.view.copy_(values)
                slot.holds_value = True
            elif values.any():  # kept out of the bucket, which later passes rescale
                self._earlier[slot] = values.clone()

    @torch.no_grad()
    def _take(self, slot: Slot, grad: Tensor) -> None:
        """Adds a gradient from autograd to its slot, and sends any buckets that are then ready."""
        if self._scale:
            if grad.is_sparse:
                slot.is_sparse = True
                sparse.note_rows(slot.parameter, grad)
            values = local_part(grad).to_dense()
            if slot.bucket.wait is None:
                if self._is_accumulating and slot.parameter.grad is None:  # this one gradient was cleared
                    slot.holds_value = False
                slot.add(values, self._scale)
            else:  # reentrant checkpointing delivers a shared parameter's gradient in parts
                self._late[slot] = values * self._scale + self._late.get(slot, 0)
            slot.is_used = True
            slot.publish()
        if not slot.has_arrived:
            slot.has_arrived = True
            slot.bucket.missing -= 1
        if self._overlaps:
            self._send(only_complete=True)

    def _send(self, only_complete: bool) -> None:
        """Starts the buckets' all-reduces, in the same order on all ranks whatever order the gradients come in."""
        for bucket in self._buckets[self._next_bucket :]:
            if only_complete and bucket.missing > 0:
                return
            for slot in bucket.slots:
                if not slot.holds_value:
                    slot.view.zero_()
                if slot in self._earlier:
                    slot.view.add_(self._earlier.pop(slot))
            bucket.wait = self._context.groups[0].start_sum(bucket.flat)
            self._next_bucket += 1

    @torch.no_grad()
    def finish(self, is_weight_wrong: bool) -> None:
        """Ends a backward pass. If it reduces, each parameter that any rank used then has the combined gradient.

        With `is_weight_wrong` on any rank, the reduction raises on all.
        """
        self._sharded.end()
        if not self._reduces:
            self._is_accumulating = True
            self._versions = self._grad_versions()
            if is_weight_wrong:
                self._weight = math.nan
            return
        slot_counts = self._complete(is_weight_wrong, error=None)
        for slot, (ranks_using, ranks_late, ranks_sparse) in zip(self._slots, slot_counts):
            if ranks_late:
                late = torch.zeros_like(slot.view).add_(self._late.get(slot, 0))
                self._context.all_reduce(late)
                slot.view.add_(late)
            if ranks_sparse:
                sparse.merge_rows(slot.parameter, self._context)
            if ranks_using:
                slot.publish()
        self._reset()

    @torch.no_grad()
    def fail(self, error: Exception) -> NoReturn:
        """Ends a backward pass that has raised. If it reduces, all ranks raise, and are then in step again."""
        if self._reduces:
            self._complete(is_weight_wrong=False, error=error)
        self._context.report_failure(error)  # or this rank's next step would be reduced with the others' current one
        self.abandon()
        raise error

    def _complete(self, is_weight_wrong: bool, error: Exception | None) -> list[list[int]]:
        """Reduces the remaining buckets. For each slot, returns how many ranks used it, were late, and were sparse."""
        self._send(only_complete=False)
        self._wait()
        # One all-reduce counts the ranks that set each flag: a row for each slot, and a last row for faults.
        flags = [[slot.is_used, slot in self._late, slot.is_sparse] for slot in self._slots]
        flags.append([is_weight_wrong, error is not None, False])
        counts = torch.tensor(flags, dtype=torch.int32, device=self._context.device)
        self._context.all_reduce(counts)
        *slot_counts, (ranks_with_wrong_weight, ranks_with_error, _) = counts.tolist()
        if ranks_with_error:
            self.abandon()
            self._context.raise_first_error(error)
        if ranks_with_wrong_weight:
            self.abandon()
            raise UnknownWeight
        return slot_counts

    def _wait(self) -> None:
        for bucket in self._buckets:
            wait = bucket.wait
            bucket.wait = None  # first, as waiting may raise
            if wait:
                wait()

    def abandon(self) -> None:
        """Drops gradients that can no longer be right."""
        self._wait()
        for slot in self._slots:
            slot.parameter.grad = None
        self._sharded.abandon()
        self._reset()


class UnknownWeight(ValueError):
    """The ranks' gradients cannot be combined, because some rank's weight is not known."""

    def __str__(self) -> str:
        return (
            "on some rank the weight is negative or not finite, or the rows behind the loss cannot be told from "
            "the model's inputs: call model.backward(loss, weight=...) with the number of items that the loss is a "
            "mean of"
        )


def _remove_hooks(hooks: list[RemovableHandle]) -> None:
    for hook in hooks:
        hook.remove()


def _gradient_hook(owner: "weakref.ref[Reducer]", index: int, grads: tuple[Tensor | None, ...]) -> tuple[None] | None:
    """Hands a gradient to the reducer and hides it from autograd's own accumulation, which saves a pass over it."""
    reducer = owner()
    if reducer is None or grads[0] is None:
        return None
    on_gradient = reducer._on_gradient()
    if on_gradient is None:
        return None
    on_gradient()
    reducer._take(reducer._slots[index], grads[0])
    return (None,)
