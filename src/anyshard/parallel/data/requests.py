"""Collectives for ranks that run different code, as they do when they take different branches or have no batch.

Before each collective, all ranks say what they are waiting for. The most urgent requests are served, with the help
of the ranks that did not make them. So a rank that has nothing to do must wait here, and nowhere else.
"""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from enum import IntEnum
from typing import Any, NamedTuple

import torch

from anyshard.comm import Group, MeshContext

EXACT_BITS = 52  # of a whole number in a request, which travels as float64


class Kind(IntEnum):
    """What a rank can wait for, from the most urgent."""

    TRANSFER = 0  # of a block's parameters, or of their gradients
    STATISTICS = 1  # of a batch norm's inputs
    GRADIENT_SUMS = 2  # of a batch norm's outputs
    # The rest are places. Ranks leave one when no rank is waiting for anything more urgent.
    END_OF_FORWARD = 3
    EDGE_OF_ACCUMULATING_PASS = 4
    ALL_DONE = 5


class Request(NamedTuple):
    kind: int
    service: int = 0
    # The service gives these their meaning.
    item: int = 0
    detail: int = 0
    weight: float = 0.0


class _Registry:
    """The services of one group, under numbers that are the same on all its ranks."""

    def __init__(self) -> None:
        self.services: weakref.WeakValueDictionary[int, Service] = weakref.WeakValueDictionary()
        self.numbers = itertools.count(1)


_registries: weakref.WeakKeyDictionary[Group, _Registry] = weakref.WeakKeyDictionary()


def _registry_of(context: MeshContext) -> _Registry:
    return _registries.setdefault(context.groups[0], _Registry())


class Service(ABC):
    """Serves some kinds of requests on a mesh of one axis. All ranks make theirs in the same order."""

    def __init__(self, context: MeshContext) -> None:
        self.context = context
        self._number, self._copies = next(_registry_of(context).numbers), 0
        _registry_of(context).services[self._number] = self

    def __getstate__(self) -> dict[str, Any]:
        # One rank may copy a model alone, so a copy's number does not come from the registry.
        self._copies += 1
        return vars(self) | {"_number": hash((self._number, self._copies)) % 2**EXACT_BITS, "_copies": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _registry_of(self.context).services[self._number] = self

    def request(self, kind: Kind, item: int, detail: int = 0, weight: float = 0.0) -> Request:
        return Request(kind, self._number, item, detail, weight)

    def ask(self, request: Request) -> None:
        """Returns once this rank's request has been served."""
        _wait_for(self.context, request)

    @abstractmethod
    def serve(self, requests: list[Request | None]) -> bool:
        """Runs on all ranks, with each one's request of one kind. Returns whether this rank's own has been served."""

    def settle(self) -> None:  # noqa: B027
        """Finishes what `serve` has begun in the background."""


def serve_others(context: MeshContext, place: Kind = Kind.ALL_DONE) -> None:
    """Helps with the other ranks' requests until they have come as far as this one."""
    _wait_for(context, Request(place))
    for service in list(_registry_of(context).services.values()):
        service.settle()


def _wait_for(context: MeshContext, own: Request) -> None:
    is_served = False
    while not is_served:
        requests = _gather(context, own)
        urgent = min(request.kind for request in requests)
        is_served = own.kind == urgent if urgent >= Kind.END_OF_FORWARD else _serve(context, requests, urgent)


def _gather(context: MeshContext, own: Request) -> list[Request]:
    (group,) = context.groups
    flat = group.all_gather(torch.tensor(own, dtype=torch.float64, device=context.device), [len(own)] * group.size)
    rows = flat.view(group.size, len(own)).tolist()
    return [
        Request(int(kind), int(service), int(item), int(detail), weight) for kind, service, item, detail, weight in rows
    ]


def _serve(context: MeshContext, requests: list[Request], kind: int) -> bool:
    by_service: dict[int, list[Request | None]] = defaultdict(lambda: [None] * context.size)
    for rank, request in enumerate(requests):
        if request.kind == kind:
            by_service[request.service][rank] = request
    is_served = False
    for number, own_requests in by_service.items():
        service = _registry_of(context).services.get(number)
        if service is None:
            context.groups[0].failures.give_up(
                f"rank {context.rank} no longer has a model that another rank is running"
            )
        is_served |= service.serve(own_requests)
    return is_served
