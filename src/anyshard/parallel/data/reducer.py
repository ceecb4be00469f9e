"""Sums the ranks' gradients of replicated parameters, while the backward pass runs."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from anyshard.distributed import MeshContext
from anyshard.parallel.data import sparse
from anyshard.parallel.data.buckets import Slot, local_part, make_buckets


class Reducer:
    """Collects gradients in buckets, and all-reduces the buckets.

    From `begin` until `reduce`, the sum of the ranks' slots is the gradient that one process would have so far.
    """

    def __init__(self, parameters: Sequence[Tensor], context: MeshContext, old: "Reducer | None" = None) -> None:
        """It takes over the gradients that `old` had yet to reduce."""
        self._context = context
        self._buckets = make_buckets(parameters, context)
        self._places = {slot.parameter: (bucket, slot) for bucket in self._buckets for slot in bucket.slots}
        self._slots = [slot for _, slot in self._places.values()]
        # The parameters whose `.grad` is this rank's own addend. Any other `.grad` is the same on all ranks.
        self._unreduced: set[Tensor] = old._unreduced if old else set()
        self._sent = 0  # the number of buckets
        self._late: dict[Slot, Tensor] = {}  # what arrived after its bucket was sent

    @torch.no_grad()
    def begin(self) -> None:
        """Brings what each `.grad` holds into its slot, whatever the caller has done to it since the last pass."""
        for bucket in self._buckets:
            bucket.leave_kept_gradients()
            bucket.missing = {slot for slot in bucket.slots if slot.parameter.requires_grad}
        for slot in self._slots:
            grad = slot.parameter.grad
            if grad is None:
                self._unreduced.discard(slot.parameter)
                sparse.forget_rows(slot.parameter)
            # The first rank adds for all what they have in common.
            slot.holds_value = grad is not None and (self._context.rank == 0 or slot.parameter in self._unreduced)
            if grad is not None and slot.holds_value and not slot.is_published():
                slot.view.copy_(local_part(grad).to_dense())
                slot.publish()

    def own_addends(self) -> Iterator[tuple[Tensor, Tensor]]:
        """After `begin`, each parameter that has a gradient, with this rank's addend of it, to be written in place."""
        for slot in self._slots:
            if slot.parameter.grad is not None:
                if not slot.holds_value:
                    slot.view.zero_()
                    self._hold(slot)
                yield slot.parameter, slot.view

    def _hold(self, slot: Slot) -> None:
        slot.holds_value = True
        slot.publish()
        self._unreduced.add(slot.parameter)

    @torch.no_grad()
    def add(self, parameter: Tensor, grad: Tensor) -> None:
        bucket, slot = self._places[parameter]
        if grad.is_sparse:
            slot.is_sparse = True
            sparse.note_rows(parameter, grad)
        values = local_part(grad).to_dense()
        if bucket.wait is None:
            slot.add(values)
        else:  # reentrant checkpointing delivers a shared parameter's gradient in parts
            self._late[slot] = values + self._late.get(slot, 0)
        self._hold(slot)
        bucket.missing.discard(slot)

    def expect_no_more(self) -> None:
        for bucket in self._buckets:
            bucket.missing.clear()

    def count_ready(self) -> int:
        """How many buckets, from the first, have all their gradients."""
        waiting = (index for index in range(self._sent, len(self._buckets)) if self._buckets[index].missing)
        return next(waiting, len(self._buckets))

    def send(self, count: int, is_agreed: bool = False) -> None:
        """Starts the all-reduces of so many buckets, in one order on all ranks whatever order gradients come in."""
        for bucket in self._buckets[self._sent : count]:
            for slot in bucket.slots:
                if not slot.holds_value:
                    slot.view.zero_()
            bucket.wait = self._context.groups[0].start_sum(bucket.flat, is_agreed)
            self._sent += 1

    @torch.no_grad()
    def reduce(self, has_failed: bool) -> bool:
        """Gives each parameter that any rank has used the sum. Returns whether any rank's backward pass has failed."""
        self.send(len(self._buckets))
        self._wait()
        # One all-reduce counts the ranks that set each flag: a row for each slot, and a last row for failures.
        flags = [[slot.holds_value, slot in self._late, slot.is_sparse] for slot in self._slots]
        counts = torch.tensor([*flags, [has_failed] * 3], dtype=torch.int32, device=self._context.device)
        self._context.all_reduce(counts)
        *of_slots, failures = counts.tolist()
        for slot, (ranks_using, ranks_late, ranks_sparse) in zip(self._slots, of_slots):
            if ranks_late:
                late = torch.zeros_like(slot.view).add_(self._late.get(slot, 0))
                self._context.all_reduce(late)
                slot.view.add_(late)
            if ranks_sparse:
                sparse.merge_rows(slot.parameter, self._context)
            if ranks_using:
                slot.publish()
        self.reset()
        return any(failures)

    def _wait(self) -> None:
        for bucket in self._buckets:
            wait = bucket.wait
            bucket.wait = None  # first, as waiting may raise
            if wait:
                wait()

    def reset(self) -> None:
        """Waits for any bucket that is under way, and forgets the passes since the last reduction."""
        self._sent, self._late, self._unreduced = 0, {}, set()
        for slot in self._slots:
            slot.is_sparse = False
        self._wait()
