"""The random numbers of a split model: the same on all ranks outside its regions, and each rank's own inside.

Nothing shows beforehand whether a model will draw any. So every call is prepared for it, and one that has drawn
none leaves the generators as it found them.
"""

import torch
from torch import Tensor

from anyshard._buffers import fingerprint
from anyshard.comm import MeshContext
from anyshard.comm.randomness import adopt_first_state, draw_seed, generators_of

States = list[Tensor]  # one for each generator


class SharedRandomness:
    def __init__(self, context: MeshContext) -> None:
        self._context = context
        # A rank that has no features in a region draws nothing there, and must be told that others have.
        self.has_idle_rank = False
        self._has_drawn = False
        self._before_call: States = []
        self._last_seen: States = []

    def begin_call(self) -> int:
        """Returns a hash of the generators, for the ranks to compare."""
        self._before_call = self._last_seen = self._states()
        self._has_drawn = False
        return fingerprint(self._before_call)

    def adopt_first(self) -> None:
        for generator in generators_of(self._context):
            adopt_first_state(generator, self._context)
        self._last_seen = self._states()

    def fork(self) -> States:
        """Gives this rank numbers of its own, and returns what `join` needs.

        The shared generators advance by one draw, however much each rank draws before it joins.
        """
        self._notice_draws()
        generators = generators_of(self._context)
        seeds = [int(draw_seed(generator)) for generator in generators]
        shared = self._states()
        for generator, seed in zip(generators, seeds):
            generator.manual_seed(seed + self._context.rank)
        self._last_seen = self._states()
        return shared

    def join(self, shared: States) -> None:
        self._notice_draws()
        self._restore(shared)

    def agree_on_draws(self) -> None:
        if self.has_idle_rank:
            has_drawn = torch.tensor(self._has_drawn, device=self._context.device)
            self._context.all_reduce(has_drawn, "max")
            self._has_drawn = bool(has_drawn)

    def end_call(self) -> None:
        self._notice_draws()
        if not self._has_drawn:
            self._restore(self._before_call)

    def _notice_draws(self) -> None:
        if not self._has_drawn:
            self._has_drawn = not all(map(_are_equal, self._states(), self._last_seen))

    def _states(self) -> States:
        return [generator.get_state() for generator in generators_of(self._context)]

    def _restore(self, states: States) -> None:
        for generator, state in zip(generators_of(self._context), states):
            generator.set_state(state)
        self._last_seen = states


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.numpy().tobytes() == b.numpy().tobytes()  # several times faster than torch.equal
