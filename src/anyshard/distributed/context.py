"""This rank's place in a mesh, and the collectives over all of the mesh's ranks."""

import atexit
import functools
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from math import prod
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from anyshard import _torch
from anyshard.distributed.group import Group, gather_values
from anyshard.transport.consensus import Consensus


class MeshContext(Consensus):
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

    @property
    def job_rank(self) -> int:
        return dist.get_rank()

    def any_rank(self, flag: bool) -> bool:
        flags = torch.tensor([flag], device=self.device)
        self.all_reduce(flags, "max")
        return bool(flags)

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
