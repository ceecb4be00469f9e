"""This rank's place in a mesh, and the collectives over all of the mesh's ranks."""

import atexit
import functools
import json
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from math import prod
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _torch
from anyshard.distributed.group import Group, gather_values


class MeshContext:
    """Holds this rank's coordinate in a mesh and a `Group` for each axis, and runs collectives over all the axes.

    Meshes over the same process groups share one context, so contexts can be compared by identity.
    """

    def __init__(self, mesh: DeviceMesh, groups: tuple[Group, ...]) -> None:
        self.mesh = mesh
        self.groups = groups
        self.shape = tuple(group.size for group in groups)
        self.coordinate = tuple(group.rank for group in groups)
        self.size = prod(self.shape)
        self.rank = sum(rank * prod(self.shape[axis + 1 :]) for axis, rank in enumerate(self.coordinate))
        self.device = torch.empty(0, device=mesh.device_type).device

    def __deepcopy__(self, memo: object) -> "MeshContext":
        return self

    def all_reduce(self, tensor: Tensor, op: str = "sum") -> None:
        for group in self.groups:
            group.all_reduce(tensor, op)

    def broadcast(self, tensor: Tensor) -> None:
        """Gives every rank the first one's values."""
        for group in self.groups:
            group.broadcast(tensor, 0)

    def all_gather_json(self, value: Any) -> list[Any]:
        """Returns every rank's value, in row-major order. The values travel as JSON, so tuples come back as lists."""
        return gather_values(self.groups, self.device, value)

    def require_same(self, what: str, value: Any) -> None:
        """Raises on every rank unless all give the same value."""
        self.check_same(what, self.all_gather_json(value))

    def require_same_entries(self, what: str, entries: dict[str, Any]) -> None:
        """As `require_same`, but the error names the first entry that differs."""
        digest = xxhash.xxh3_128_hexdigest(json.dumps(entries).encode())
        if len(set(self.all_gather_json(digest))) == 1:
            return
        entries_by_rank = self.all_gather_json(entries)
        all_names = dict.fromkeys(name for each in entries_by_rank for name in each)
        for name in all_names:
            self.check_same(f"{name} of {what}", [each.get(name) for each in entries_by_rank])

    @staticmethod
    def check_same(what: str, values: list[Any]) -> None:
        """Raises unless the ranks' values, which have been gathered already, are all equal."""
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(f"the ranks disagree on {what}: rank 0 has {values[0]}, rank {rank} has {value}")

    @contextmanager
    def shared_errors(self) -> Iterator[None]:
        """Wraps a step that has no collectives. If it raises on any rank, it raises on all."""
        error = None
        try:
            yield
        except Exception as caught:
            error = caught
        failed = torch.tensor([error is not None], device=self.device)
        self.all_reduce(failed, "max")
        if failed:
            self.raise_first_error(error)

    def raise_first_error(self, error: Exception | None) -> NoReturn:
        """All ranks call this once they know that some have failed, each with its own error if it has one."""
        report = None if error is None else _ErrorReport.of(error)
        reports = self.all_gather_json(report)
        first_rank = next(rank for rank, each in enumerate(reports) if each is not None)
        # Where this rank's own error is the same as the first, it is kept for its traceback.
        if error is None or not _ErrorReport(*reports[first_rank]).is_of(error):
            error = _ErrorReport(*reports[first_rank]).rebuild()
        raise error

    def report_failure(self, error: BaseException | None) -> None:
        """Says that this rank has left a step that has collectives, so that ranks that have not raise the cause."""
        for group in self.groups:
            group.failures.report(error)

    @contextmanager
    def reporting_failure(self) -> Iterator[None]:
        """Wraps a step that has collectives, and reports it if it raises."""
        try:
            yield
        except Exception as error:
            self.report_failure(error)
            raise

    def watch_backward(self) -> None:
        """Reports a failure if the running backward pass raises."""
        if self.size > 1:
            _torch.if_backward_raises(functools.partial(self.report_failure, None))


class SingleProcess:
    """Stands in for a `MeshContext` when there is no process group. This process is then the only rank."""

    size = 1
    rank = 0
    shared_errors = staticmethod(nullcontext)

    def all_gather_json(self, value: Any) -> list[Any]:
        return [value]

    def require_same(self, what: str, value: Any) -> None:
        pass

    require_same_entries = require_same


class _ErrorReport(NamedTuple):
    """Describes an exception in a form that can travel to other ranks as JSON."""

    classes: list[tuple[str, str]]  # the module and name of its class, and then of each base
    message: str
    errno: int | None
    rank: int  # in the whole job

    @staticmethod
    def of(error: Exception) -> "_ErrorReport":
        classes = [(kind.__module__, kind.__name__) for kind in type(error).__mro__]
        return _ErrorReport(classes, str(error), error.errno if isinstance(error, OSError) else None, dist.get_rank())

    def is_of(self, error: Exception) -> bool:
        return (type(error).__name__, str(error)) == (self.classes[0][1], self.message)

    def rebuild(self) -> Exception:
        """Makes an exception of the nearest class that is loaded here, so that `except` acts alike on all ranks."""
        message = f"rank {self.rank} failed: {self.message}"
        for module, name in self.classes:
            kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
            if not (isinstance(kind, type) and issubclass(kind, Exception)):
                continue
            try:
                error = kind(message)
            except TypeError:  # a few classes take more than a message
                continue
            if isinstance(error, OSError):
                error.errno = self.errno
            return error
        return RuntimeError(message)


class _RecentMesh(NamedTuple):
    mesh: DeviceMesh  # held so that its id is not reused
    context: MeshContext


_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Group] = weakref.WeakKeyDictionary()
_contexts: weakref.WeakValueDictionary[object, MeshContext] = weakref.WeakValueDictionary()
_recent: dict[int, _RecentMesh] = {}  # by the mesh's id
_MAX_RECENT_MESHES = 64


def context_of(mesh: DeviceMesh) -> MeshContext:
    """Returns the context of a mesh that this rank is part of. It does not communicate."""
    if recent := _recent.get(id(mesh)):
        return recent.context
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"expected a DeviceMesh, such as anyshard.init() returns, not {type(mesh).__name__}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not part of {mesh}")
    for group in mesh.get_all_groups():
        if group not in _groups:
            _groups[group] = Group(group)
            # Registered last, it runs before any handler that destroys the group.
            atexit.unregister(_report_uncaught_error)
            atexit.register(_report_uncaught_error)
    groups = tuple(_groups[group] for group in mesh.get_all_groups())
    context = _contexts.setdefault((groups, mesh.device_type), MeshContext(mesh, groups))
    if len(_recent) == _MAX_RECENT_MESHES:
        _recent.clear()
    _recent[id(mesh)] = _RecentMesh(mesh, context)
    return context


def _report_uncaught_error() -> None:
    """Tells the other ranks, which would see only that this one has ended, of the error that ends it."""
    if error := getattr(sys, "last_value", None):
        for group in list(_groups.values()):
            group.failures.report(error)


def interrupt_all(reason: str) -> None:
    """Makes this rank's collectives on every mesh raise from now on. Any thread may call it."""
    for group in list(_groups.values()):
        group.failures.interrupt(reason)


def single_axis_context(mesh: DeviceMesh, what: str) -> MeshContext:
    """Returns the context of a mesh that must have one axis. `what` starts the error, as in "DataParallel works"."""
    context = context_of(mesh)
    if len(context.shape) != 1:
        raise ValueError(f'{what} over one mesh axis, not {context.shape}: pick one by name, as in mesh["name"]')
    return context


def all_reduce(tensor: Tensor, mesh: DeviceMesh, op: str = "sum") -> Tensor:
    """Combines the ranks' tensors in place, by "sum", "prod", "max" or "min". Autograd does not see it."""
    if type(tensor) not in (Tensor, torch.nn.Parameter):
        raise TypeError(f"all_reduce takes a plain tensor, not a {type(tensor).__name__}")
    context_of(mesh).all_reduce(tensor, op)
    return tensor
