"""Keeps the tensor-parallel ranks of one stage in step. The first broadcasts each order, and all carry it out."""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from anyshard.backends.protocol import Runner
from anyshard.engine.executor import StepFailed
from anyshard.engine.rank_messages import CacheUpdates, Finish, Order, Step, decode_order, encode
from anyshard.store.file_header import CheckpointError
from anyshard.transport.groups import RankGroup


class StageRank(NamedTuple):
    group: RankGroup
    runners: Sequence[Runner]  # the model's, and any draft model's

    def run(self, order: Step | Finish) -> np.ndarray:
        """Raises StepFailed if the ranks can go on, and any other error if not."""
        self._tell(order)
        return self._compute(order)

    def apply_cache_updates(self, updates: CacheUpdates) -> None:
        self._tell(updates)
        self._apply(updates)

    def dismiss(self) -> None:
        self.group.broadcast(b"")

    def follow(self) -> None:
        """Runs on every rank but the first, until that dismisses it."""
        while message := self.group.broadcast():
            if isinstance(order := decode_order(message), CacheUpdates):
                self._apply(order)
            else:
                with suppress(StepFailed):  # the first rank has it too
                    self._compute(order)

    def _tell(self, order: Order) -> None:
        if self.group.size > 1:
            self.group.broadcast(encode(order))

    def _apply(self, updates: CacheUpdates) -> None:
        for runner in self.runners:
            runner.apply_cache_updates(updates.copies, updates.dropped)

    def _compute(self, order: Step | Finish) -> np.ndarray:
        try:
            if isinstance(order, Finish):
                return self.runners[0].finish(order.hidden.array(), order.outputs)
            return self.runners[order.is_draft].run(order.sequences, order.hidden.array() if order.hidden else None)
        except Exception as error:
            self.group.require_common_failure(error)
            if isinstance(error, CheckpointError):  # no later step could be right either
                raise
            raise StepFailed(repr(error)) from error
