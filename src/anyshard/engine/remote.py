"""An executor whose ranks form torch's default process group. That is the caller's own, so none of them runs there."""

import logging
import os
import warnings
from collections.abc import Sequence
from multiprocessing.connection import Connection, Pipe
from typing import Any, NamedTuple

import numpy as np

from anyshard._progress import Progress
from anyshard.backends.protocol import Backend, SequenceInput
from anyshard.distributed import context_of, init
from anyshard.distributed.launch import Workers
from anyshard.distributed.mesh_group import MeshGroup
from anyshard.engine.executor import Executor, ExecutorInfo, StepFailed
from anyshard.engine.local_ranks import RankProcesses
from anyshard.engine.pipeline import Pipeline
from anyshard.engine.rank_messages import CacheUpdates
from anyshard.engine.ranks import follow, lead
from anyshard.engine.settings import Settings
from anyshard.system.resources import usable_threads


class _Call(NamedTuple):
    """Of a method of rank 0's executor."""

    method: Any
    arguments: tuple[Any, ...]


class RemoteExecutor(Executor):
    def __init__(self, settings: Settings, backends: Sequence[Backend], progress: Progress) -> None:
        files = [each for backend in backends for each in backend.descriptors]
        self._pipe, theirs = Pipe()
        with theirs:
            end = theirs.fileno()
            pool = Workers(len(settings.shares), lambda rank: files if rank else [end, *files], settings.cores)
        self.monitors = [processes := RankProcesses(pool, _run_rank, settings, backends, end)]
        with processes.loading():
            while not isinstance(message := self._pipe.recv(), ExecutorInfo):
                if isinstance(message, str):
                    warnings.warn(message, stacklevel=1)
                else:
                    progress(*message)
        self.info = message

    def _call(self, method: Any, *arguments: Any) -> Any:
        self._pipe.send(_Call(method, arguments))
        if isinstance(result := self._pipe.recv(), StepFailed):
            raise result
        return result

    def start(self, sequences: list[SequenceInput]) -> None:
        self._call(Pipeline.start, sequences)

    def result(self) -> np.ndarray:
        return self._call(Pipeline.result)

    def run_draft(self, sequences: list[SequenceInput]) -> np.ndarray:
        return self._call(Pipeline.run_draft, sequences)

    def apply_cache_updates(self, updates: CacheUpdates) -> None:
        self._call(Pipeline.apply_cache_updates, updates)

    def keep_alive(self) -> None:
        self._call(Pipeline.keep_alive)

    def dismiss(self) -> None:
        """The processes are killed next."""


def _run_rank(settings: Settings, backends: Sequence[Backend], end: int) -> None:
    logging.getLogger("transformers").setLevel(logging.ERROR)  # the caller has read the same config
    world = MeshGroup(context_of(init()))
    if world.rank > 0:
        follow(settings, backends, world, usable_threads())
        return
    pipe = Connection(os.dup(end))
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: pipe.send(str(message))
        executor = lead(settings, backends, world, usable_threads(), lambda *report: pipe.send(report))
    pipe.send(executor.info)
    while True:
        call: _Call = pipe.recv()
        try:
            pipe.send(call.method(executor, *call.arguments))
        except StepFailed as failure:
            pipe.send(failure)
