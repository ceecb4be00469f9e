"""Says which masks a wrapped module's forward pass gets, and where this rank's rows lie in them."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from anyshard.distributed import MeshContext
from anyshard.distributed.group import gather_values
from anyshard.parallel.data.requests import Kind, Request, Service
from anyshard.parallel.masks import Mask, drawing_from
from anyshard.tensor import ShardedTensor, get_spec, tensors_in

_STATE_VERSION = 1
_REMEMBERED_PASSES = 64

# For each mesh, the wrappers that have drawn masks since a backward pass. Their places keep their masks apart.
_wrappers_in_step: weakref.WeakKeyDictionary[MeshContext, dict[int, int]] = weakref.WeakKeyDictionary()


def end_step(context: MeshContext) -> None:
    _wrappers_in_step.pop(context, None)


class Dropout(Service):
    """At a forward pass's first dropout, the ranks agree on its seed, and learn where their rows lie in the batch.

    A request's item is the number of forward passes that the rank has made before this one, since a backward pass.
    """

    def __init__(self, module: nn.Module, context: MeshContext, rows_come_second: bool) -> None:
        super().__init__(context)
        self._module, self._rows_come_second = module, rows_come_second
        self._seed: int | None = None
        self._drawn = 0  # the forward passes that have drawn masks from that seed
        self._drawn_at_reduction = 0
        self._torchs_seed: int | None = None  # the first rank's, when it was last seen
        self._seed_at_start: int | None = None  # this rank's, as the running forward pass began
        self._index, self._rows = 0, dict[int, int]()  # of this rank's latest forward passes
        self._replayed: Mask | None = None
        self._agreed: Mask | None = None
        self._identity = object()  # which masks may hold without keeping the module alive
        end_step(context)

    @contextmanager
    def forward_pass(self, inputs: object) -> Iterator[None]:
        index, calls, first = self._index, itertools.count(), None
        self._index += 1
        self._rows[index] = self._count_rows(inputs)
        self._rows.pop(index - _REMEMBERED_PASSES, None)
        self._seed_at_start = torch.initial_seed()

        def source(earlier: Mask | None) -> Mask:
            nonlocal first
            if first is None:
                # A caller that has restored the generator, as gradient caching does, expects the same masks again.
                is_replay = earlier and self._is_since_reduction(earlier)
                self._replayed = earlier if is_replay else None
                self.ask(self.request(Kind.DROPOUT_SEED, index))
                first = self._agreed
            assert first is not None
            return first._replace(call=(first.call[0], next(calls)))

        try:
            with drawing_from(source):
                yield
        finally:
            self._seed_at_start = None

    def _is_since_reduction(self, mask: Mask) -> bool:
        seed, number = mask.seed
        return mask.owner is self._identity and seed == self._seed and self._drawn_at_reduction <= number < self._drawn

    def _count_rows(self, inputs: object) -> int:
        tensors = [tensor for tensor in tensors_in(inputs) if tensor.ndim]
        if not tensors:
            return 1
        return tensors[0].shape[self._rows_come_second and tensors[0].ndim > 1]

    def end_pass(self, has_reduced: bool) -> None:
        self._index, self._rows = 0, {}
        if has_reduced:
            self._drawn_at_reduction = self._drawn

    def serve(self, requests: list[Request | None]) -> bool:
        index, own = min(each.item for each in requests if each), requests[self.context.rank]
        is_own = own is not None and own.item == index
        replayed = self._replayed if is_own else None
        torchs_seed = torch.initial_seed() if self._seed_at_start is None else self._seed_at_start
        report = self._rows.get(index, 0), replayed and (replayed.seed[1], replayed.call[0]), torchs_seed
        rows, replays, seeds = zip(*self.context.all_gather_json(report))
        self._follow(self._of_first_model_rank(seeds[0]))
        assert self._seed is not None
        number, place = next(filter(None, replays), None) or self._advance()
        rank = self.context.rank
        self._agreed = Mask(
            (self._seed, number), (place, 0), sum(rows[:rank]), rows[rank], self._rows_come_second, self._identity
        )
        return is_own

    def _of_first_model_rank(self, seed: int) -> int:
        """The ranks that split the model run the same rows, and need the same masks."""
        split = next((each for each in self._module.parameters() if isinstance(each, ShardedTensor)), None)
        groups = [] if split is None else get_spec(split).context.groups
        others = [group for group in groups if group is not self.context.groups[0]]
        return gather_values(others, self.context.device, seed)[0] if others else seed

    def _follow(self, torchs_seed: int) -> None:
        """Starts again if the first rank has been given a new seed."""
        if torchs_seed not in (self._torchs_seed, self._seed):
            self._seed, self._drawn, self._drawn_at_reduction = torchs_seed, 0, 0
        self._torchs_seed = torchs_seed

    def _advance(self) -> tuple[int, int]:
        places = _wrappers_in_step.setdefault(self.context, {})
        self._drawn += 1
        return self._drawn - 1, places.setdefault(self.number, len(places))

    def state(self) -> dict[str, int] | None:
        """None until a mask has been drawn."""
        return None if self._seed is None else {"version": _STATE_VERSION, "seed": self._seed, "drawn": self._drawn}

    def load_state(self, state: dict[str, int] | None) -> None:
        if state is None:
            return
        if state["version"] > _STATE_VERSION:
            raise ValueError("this state of dropout was saved by a newer anyshard")
        self._seed, self._drawn, self._drawn_at_reduction = state["seed"], state["drawn"], state["drawn"]
        self._torchs_seed = torch.initial_seed()
