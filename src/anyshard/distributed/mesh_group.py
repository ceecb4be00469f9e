"""The ranks of a torch process group, as a group that can serve a model."""

import socket
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from anyshard.distributed.context import MeshContext
from anyshard.distributed.joining import subcontext
from anyshard.transport.groups import RankGroup, SingleProcess
from anyshard.transport.links import Wire
from anyshard.transport.sockets import Pair

_FOREVER = timedelta(days=3650)  # `Receiver.receive` has the limit


class MeshGroup(RankGroup):
    def __init__(self, context: MeshContext) -> None:
        self.context, (self._axis,) = context, context.groups
        self.rank, self.size, self.locations = context.rank, context.size, self._axis.locations

    @property
    def job_rank(self) -> int:
        return self.context.job_rank

    def all_gather_json(self, value: Any) -> list[Any]:
        return self.context.all_gather_json(value)

    def subgroup(self, ranks: Sequence[int]) -> RankGroup | None:
        if len(ranks) == 1:
            return SingleProcess() if self.rank in ranks else None
        context = subcontext(self.context, ranks)
        return MeshGroup(context) if context else None

    def run_native(self, run: Callable[[Any], list[int]]) -> None:
        self._axis.run_native(run)

    def _broadcast_into(self, data: bytearray) -> None:
        self.context.broadcast(torch.frombuffer(data, dtype=torch.uint8))

    def require_common_failure(self, error: Exception) -> None:
        self.context.report_failure(error)
        try:
            self.context.any_rank(True)  # which raises unless every rank failed at the same point
        except Exception as verdict:
            raise RuntimeError(f"{error}; {verdict}") from error

    def open_sockets(self, pairs: Sequence[Pair]) -> dict[Pair, socket.socket] | None:
        return self._axis.open_sockets(pairs)

    def _wire_without_socket(self, peer: int) -> Wire:
        return _GlooWire(self._axis.process_group, peer)

    def interrupt(self, reason: str) -> None:
        self._axis.failures.interrupt(reason)


def context_behind(group: RankGroup) -> MeshContext | None:
    """For code that uses torch's collectives. One rank needs none."""
    assert isinstance(group, MeshGroup) or group.size == 1
    return group.context if isinstance(group, MeshGroup) else None


class _GlooWire:
    def __init__(self, group: dist.ProcessGroup, peer: int) -> None:
        self._group, self._peer = group, peer

    def write(self, data: bytearray | memoryview) -> None:
        self._group.send([torch.frombuffer(data, dtype=torch.uint8)], self._peer, 0).wait()

    def read(self, data: bytearray | memoryview) -> None:
        self._group.recv([torch.frombuffer(data, dtype=torch.uint8)], self._peer, 0).wait(_FOREVER)

    def cut(self) -> None:
        pass
