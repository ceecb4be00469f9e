"""What the engine asks of a back end."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

import numpy as np

from anyshard._progress import Progress
from anyshard.planning.arrangement import Stage
from anyshard.planning.sizes import ModelSizes
from anyshard.spec.model_spec import TextMetadata
from anyshard.transport.groups import RankGroup


class SequenceInput(NamedTuple):
    """The new tokens of one request in a step."""

    request: int
    tokens: list[int]
    start: int  # how many are cached before them
    pages: list[int]
    outputs: int  # how many of the last tokens give logits
    is_long: bool


class Abilities(NamedTuple):
    batches: bool  # whether requests can share a pass through the model
    pages_cache: bool  # whether its KV cache lies in the scheduler's pages, as prefix reuse and speculation need
    chunks_prefill: bool
    long_after: int = sys.maxsize  # a sequence of more tokens has other RoPE frequencies, for its earlier tokens too


class Runner(Protocol):
    """One rank's part of a model, with its KV cache."""

    abilities: Abilities
    kernel: str  # for people to read
    weight_bytes: int
    page_bytes: int

    def run(self, sequences: Sequence[SequenceInput], hidden: np.ndarray | None) -> np.ndarray:
        """Returns a row of float32 logits for each of the sequences' outputs.

        One stage of several returns hidden states instead, and takes those of the stage before.
        """

    def finish(self, hidden: np.ndarray, outputs: int) -> np.ndarray:
        """The first stage turns the last one's hidden states into those logits."""

    def apply_cache_updates(self, copies: Sequence[tuple[int, int]], dropped: Sequence[int]) -> None:
        """Copies pages, in order, and forgets requests."""


class RankSetup(NamedTuple):
    """What a rank is to run, and with what."""

    stage: Stage
    group: RankGroup  # of the stage's ranks
    threads: int
    is_pinned: bool  # to a NUMA node
    cache_bits: int


class Backend(Protocol):
    """A model that is ready to be loaded. It can be pickled for processes that inherit its `descriptors`."""

    name: str
    text: TextMetadata
    descriptors: list[int]

    def sizes(self) -> ModelSizes: ...

    def open(
        self, world: RankGroup, progress: Progress
    ) -> AbstractContextManager[tuple[ModelSizes, Callable[[RankSetup], Runner]]]:
        """Every rank calls this. It gives what to plan by, and a function that loads a rank's part."""
