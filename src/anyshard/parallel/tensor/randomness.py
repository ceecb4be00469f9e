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
        self._context, self._generators = context, generators_of(context)
        # A rank that has no features in a region draws nothing there, and must be told that others have.
        self.has_idle_rank = False
        self._has_drawn = False
        self._before_call: States = []
        self._last_seen: States = []
        # While decoding, the regions of a call share one stream of this rank's, which costs less than seeding each.
        # A pass that backward may repeat in part cannot, as only the shared generators are restored for that.
        self._is_decoding = False
        self._stream_start: States = []
        self._stream: States = []

    def __deepcopy__(self, memo: object) -> "SharedRandomness":
        """A copy of a model must use torch's own generators too."""
        result = SharedRandomness(self._context)
        result.has_idle_rank = self.has_idle_rank
        return result

    def begin_call(self, is_decoding: bool) -> int:
        """Returns a hash of the generators, for the ranks to compare."""
        self._before_call = self._last_seen = self._states()
        self._has_drawn, self._is_decoding = False, is_decoding
        return fingerprint(self._before_call)

    def adopt_first(self) -> None:
        for generator in self._generators:
            adopt_first_state(generator, self._context)
        self._last_seen = self._states()

    def fork(self) -> States:
        """Gives this rank numbers of its own, and returns what `join` needs.

        The shared generators advance by one draw, however much each rank draws before it joins.
        """
        if self._stream:
            shared = self._states()
            self._set(self._stream)
            return shared
        self._notice_change(self._states(), self._last_seen)
        seeds = [int(draw_seed(generator)) for generator in self._generators]
        shared = self._last_seen = self._states()
        for generator, seed in zip(self._generators, seeds):
            generator.manual_seed(seed + self._context.rank)
        self._stream_start = self._states()
        return shared

    def join(self, shared: States) -> None:
        if self._is_decoding:
            self._stream = self._states()
        else:
            self._notice_change(self._states(), self._stream_start)
        self._set(shared)

    def agree_on_draws(self) -> None:
        """Ends a call that has not raised."""
        self._notice_change(self._states(), self._last_seen)
        self._notice_change(self._stream, self._stream_start)
        if self.has_idle_rank:
            has_drawn = torch.tensor(self._has_drawn, device=self._context.device)
            self._context.all_reduce(has_drawn, "max")
            self._has_drawn = bool(has_drawn)

    def end_call(self) -> None:
        self._is_decoding, self._stream = False, []
        if not self._has_drawn:
            self._set(self._before_call)

    def _notice_change(self, now: States, earlier: States) -> None:
        self._has_drawn = self._has_drawn or not all(map(_are_equal, now, earlier))

    def _states(self) -> States:
        return [generator.get_state() for generator in self._generators]

    def _set(self, states: States) -> None:
        for generator, state in zip(self._generators, states):
            generator.set_state(state)


def _are_equal(a: Tensor, b: Tensor) -> bool:
    return a.numpy().tobytes() == b.numpy().tobytes()  # several times faster than torch.equal
