"""Collectives for ranks that run different code, as they do when they take different branches or have no batch.

Before each collective, all ranks say what they are waiting for. The most urgent requests are served, with the help
of the ranks that did not make them. So a rank that has nothing to do must wait here, and nowhere else.
"""

import itertools
import weakref
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import torch

from anyshard.distributed import Group, MeshContext

REQUEST_BITS = 52  # of a number in a request


class Kind(IntEnum):
    """What a rank can wait for, from the most urgent."""

    TRANSFER = 0  # of a block's parameters, or of their gradients
    DROPOUT_SEED = 1
    STATISTICS = 2  # of a batch norm's inputs. The request's detail is the rank's grad mode.
    GRADIENT_SUM = 3  # in the backward pass of a batch norm or an all-gather
    END_OF_FORWARD = 4
    ALL_GATHER = 5
    END_OF_ACCUMULATING_PASS = 6
    ACCUMULATING_PASS = 7  # the start of a backward pass under `no_sync`
    REDUCING_PASS = 8
    ALL_DONE = 9


# Nothing serves these. Ranks leave one when no rank is waiting for anything more urgent.
_BARRIERS = (Kind.END_OF_FORWARD, Kind.END_OF_ACCUMULATING_PASS, Kind.ALL_DONE)


class Request(NamedTuple):
    kind: int
    service: int = 0
    # The service gives these their meaning.
    item: int = 0
    detail: int = 0
    ready: int = 0  # see `pacing`


class Paced(Protocol):
    """A series of transfers that all ranks must start in step, each once it is ready on all of them."""

    def count_ready(self) -> int: ...

    def send(self, count: int, is_agreed: bool) -> None: ...


class _Registry:
    """The objects of one group that ranks name to each other, under numbers that are the same on all of them."""

    def __init__(self) -> None:
        self.objects: weakref.WeakValueDictionary[int, Numbered] = weakref.WeakValueDictionary()
        self.numbers = itertools.count(1)
        self.mesh_services: dict[type, Any] = {}
        self.paced: Paced | None = None


_registries: weakref.WeakKeyDictionary[Group, _Registry] = weakref.WeakKeyDictionary()


def _registry_of(context: MeshContext) -> _Registry:
    group = context.groups[0]
    return _registries.get(group) or _registries.setdefault(group, _Registry())


class Numbered:
    """An object that has a twin on each rank of a mesh of one axis. All ranks make theirs in the same order."""

    def __init__(self, context: MeshContext) -> None:
        self.context = context
        self.number, self._copies = next(_registry_of(context).numbers), 0
        _registry_of(context).objects[self.number] = self

    def __getstate__(self) -> dict[str, Any]:
        # One rank may copy a model alone, so a copy's number does not come from the registry.
        self._copies += 1
        return vars(self) | {"number": hash((self.number, self._copies)) % 2**REQUEST_BITS, "_copies": 0}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _registry_of(self.context).objects[self.number] = self


class Service(Numbered, ABC):
    """Serves some kinds of requests."""

    def request(self, kind: Kind, item: int = 0, detail: int = 0) -> Request:
        return Request(kind, self.number, item, detail)

    def ask(self, request: Request) -> None:
        """Returns once this rank's request has been served."""
        _wait_for(self.context, request)

    @abstractmethod
    def serve(self, requests: list[Request | None]) -> bool:
        """Runs on all ranks, with each one's request of one kind. Returns whether this rank's own has been served."""

    def settle(self) -> None:
        """Finishes what `serve` has begun in the background."""


class MeshService(Service):
    """A service of which each mesh has one. A rank makes it when it first asks for it, or helps with it."""

    kinds: ClassVar[list[type["MeshService"]]] = []

    def __init_subclass__(cls) -> None:
        MeshService.kinds.append(cls)

    def __init__(self, context: MeshContext) -> None:
        self.number = -1 - self.kinds.index(type(self))
        self._context = weakref.ref(context)  # or the registry would keep its own key alive

    @property
    def context(self) -> MeshContext:  # type: ignore[override]
        return self._context()  # type: ignore[return-value]

    @classmethod
    def of(cls, context: MeshContext) -> Self:
        services = _registry_of(context).mesh_services
        if cls not in services:
            services[cls] = cls(context)
        services[cls]._context = weakref.ref(context)  # a group outlasts its contexts
        return services[cls]


def numbered_on(context: MeshContext) -> list[Numbered]:
    return list(_registry_of(context).objects.values())


def find_numbered(context: MeshContext, number: int) -> Any:
    """Returns this rank's twin of the object that another rank has named."""
    found = MeshService.kinds[-1 - number].of(context) if number < 0 else _registry_of(context).objects.get(number)
    if found is None:
        context.groups[0].failures.give_up(f"rank {context.rank} no longer has a model that another rank is running")
    return found


def serve_others(context: MeshContext, barrier: Kind = Kind.ALL_DONE) -> None:
    """Helps with the other ranks' requests until they have come as far as this one."""
    _wait_for(context, Request(barrier))
    for service in numbered_on(context):
        if isinstance(service, Service):
            service.settle()


@contextmanager
def pacing(context: MeshContext, transfers: Paced | None) -> Iterator[None]:
    """Inside, whenever the ranks meet for any request, they also start those of the transfers that are ready."""
    registry = _registry_of(context)
    registry.paced = transfers
    try:
        yield
    finally:
        registry.paced = None


def _wait_for(context: MeshContext, own: Request) -> None:
    is_served = False
    while not is_served:
        paced = _registry_of(context).paced
        requests = _gather(context, own._replace(ready=paced.count_ready()) if paced else own)
        if paced:
            paced.send(min(request.ready for request in requests), is_agreed=True)
        urgent = min(request.kind for request in requests)
        is_served = own.kind == urgent if urgent in _BARRIERS else _serve(context, requests, urgent)


def _gather(context: MeshContext, own: Request) -> list[Request]:
    (group,) = context.groups
    flat = group.all_gather(torch.tensor(own, device=context.device), [len(own)] * group.size)
    return list(map(Request._make, flat.view(group.size, len(own)).tolist()))


def _serve(context: MeshContext, requests: list[Request], kind: int) -> bool:
    # Here, as the ranks may be in different models.
    if kind == Kind.STATISTICS and len({request.detail for request in requests if request.kind == kind}) > 1:
        raise RuntimeError(
            "batch norm is in training mode under no_grad on some ranks only, and would be merged with the "
            "others' training batches: call eval() before evaluating"
        )
    by_service: dict[int, list[Request | None]] = defaultdict(lambda: [None] * context.size)
    for rank, request in enumerate(requests):
        if request.kind == kind:
            by_service[request.service][rank] = request._replace(ready=0)
    is_served = False
    for number, own_requests in by_service.items():
        is_served |= find_numbered(context, number).serve(own_requests)
    return is_served
