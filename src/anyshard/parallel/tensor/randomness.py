"""The random numbers of a split model: the same on all ranks outside its regions, and each rank's own inside.

Nothing shows beforehand whether a model will draw any. So every call is prepared for it, and one that has drawn
none leaves the generators as it found them. Preparing draws nothing, so the shared numbers stay one process's.
"""

from typing import Any

import torch
import xxhash
from torch import Tensor

from anyshard import _torch
from anyshard._buffers import fingerprint
from anyshard.distributed import MeshContext
from anyshard.distributed.generators import adopt_first_state, draw_seed, generators_of

States = list[Tensor]  # one for each generator


class SharedRandomness:
    def __init__(self, context: MeshContext) -> None:
        self._context, self._generators = context, generators_of(context)
        # A rank that has no features in a region draws nothing there, and must be told that others have.
        self.has_idle_rank = False
        self.own_region: Any = None  # the one whose tensors the running code works on
        self._has_drawn_own = False
        self._before_call: States = []
        self._adopted: States = []
        # While decoding, the regions of a call share one stream of this rank's, which costs less than seeding each.
        # A pass that backward may repeat in part cannot, as only the shared generators are restored for that.
        self.is_decoding = False
        self._stream_start: States = []
        self._stream: States = []

    def __deepcopy__(self, memo: object) -> "SharedRandomness":
        """A copy of a model must use torch's own generators too."""
        result = SharedRandomness(self._context)
        result.has_idle_rank = self.has_idle_rank
        return result

    def begin_call(self, is_decoding: bool) -> int:
        """Returns a hash of the generators, for the ranks to compare."""
        self._before_call = self._adopted = self._states()
        self._has_drawn_own, self.is_decoding = False, is_decoding
        return fingerprint(self._before_call)

    def adopt_first(self) -> None:
        for generator in self._generators:
            adopt_first_state(generator, self._context)
        self._adopted = self._states()

    @_torch.never_compiled
    def fork(self, name: str) -> States:
        """Gives this rank numbers of its own for the region of this name, and returns what `join` needs."""
        shared = self._states()
        if self._stream:
            self._set(self._stream)
            return shared
        for generator, state in zip(self._generators, shared):
            generator.manual_seed(xxhash.xxh3_64_intdigest(_as_bytes(state) + f"{name} {self._context.rank}".encode()))
        self._stream_start = self._states()
        return shared

    @_torch.never_compiled
    def join(self, shared: States) -> None:
        if self.is_decoding:
            self._stream = self._states()
        else:
            self._has_drawn_own |= _differ(self._states(), self._stream_start)
        self._set(shared)

    @_torch.never_compiled
    def agree_on_draws(self) -> None:
        """Ends a call that has not raised. If it drew a rank's own numbers, the next one must get others."""
        has_drawn_own = self._has_drawn_own or _differ(self._stream, self._stream_start)
        if self.has_idle_rank:
            on_any_rank = torch.tensor(has_drawn_own, device=self._context.device)
            self._context.all_reduce(on_any_rank, "max")
            has_drawn_own = bool(on_any_rank)
        for generator in self._generators if has_drawn_own else ():
            draw_seed(generator)

    @_torch.never_compiled
    def end_call(self) -> None:
        self.is_decoding, self._stream = False, []
        if not _differ(self._states(), self._adopted):
            self._set(self._before_call)

    def _states(self) -> States:
        with _torch.outside_transforms():
            return [generator.get_state() for generator in self._generators]

    def _set(self, states: States) -> None:
        for generator, state in zip(self._generators, states):
            generator.set_state(state)


def _differ(now: States, earlier: States) -> bool:
    return any(_as_bytes(a) != _as_bytes(b) for a, b in zip(now, earlier))  # several times faster than torch.equal


def _as_bytes(state: Tensor) -> bytes:
    with _torch.outside_transforms():
        return state.numpy().tobytes()
