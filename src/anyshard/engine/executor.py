"""The ranks that run a model, as the engine sees them. They hold weights and KV cache, and know no request's text."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import NamedTuple, Protocol

import numpy as np

from anyshard.backends.protocol import Abilities, SequenceInput
from anyshard.engine.rank_messages import CacheUpdates
from anyshard.planning.arrangement import Arrangement
from anyshard.planning.costs import Speeds
from anyshard.system.numa import pinned


class StepFailed(Exception):
    """A step has raised, and the ranks can go on. Its message is the error."""


class ExecutorInfo(NamedTuple):
    backend: str
    abilities: Abilities
    vocabulary: int
    context_length: int
    cache_tokens: int  # how many fit the KV cache's budget
    weight_bytes: list[int]  # of each rank
    kernel: str  # for people to read
    arrangement: Arrangement
    expected: Speeds | None  # if the hosts were measured
    draft_vocabulary: int  # 0 with no draft model
    draft_cost: float  # the time of its step, as a part of the model's

    @property
    def longest(self) -> int:
        """The most tokens that a prompt and its answer can have."""
        return min(self.context_length, self.cache_tokens)


class Monitor(Protocol):
    """Notices that a rank is lost, whatever the engine is doing."""

    def on_loss(self, callback: Callable[[str], object]) -> None: ...

    def keeping(self) -> AbstractContextManager[None]:
        """Wraps work with the ranks, so that an error that follows from a loss names it."""


class Executor(ABC):
    """One thread uses it, within `running`. Any error but StepFailed is its end."""

    info: ExecutorInfo
    monitors: list[Monitor]
    cores: list[int] | None = None  # to pin that thread to

    @contextmanager
    def running(self) -> Iterator[None]:
        """Ends the ranks afterwards."""
        with ExitStack() as stack:
            stack.enter_context(pinned(self.cores))
            for monitor in self.monitors:
                stack.enter_context(monitor.keeping())
            yield
            self.dismiss()

    @abstractmethod
    def start(self, sequences: list[SequenceInput]) -> None:
        """Starts a step. As many can be under way as there are stages."""

    @abstractmethod
    def result(self) -> np.ndarray:
        """Waits for the logits of the oldest step that is under way."""

    @abstractmethod
    def run_draft(self, sequences: list[SequenceInput]) -> np.ndarray: ...

    @abstractmethod
    def apply_cache_updates(self, updates: CacheUpdates) -> None: ...

    @abstractmethod
    def keep_alive(self) -> None:
        """Shows that all ranks are there, and starts their timeouts anew. No step may be under way."""

    @abstractmethod
    def dismiss(self) -> None: ...
