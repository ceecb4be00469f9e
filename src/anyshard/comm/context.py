"""All the ranks of a mesh: where this one stands, and how they come to agree."""

import json
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from math import prod
from typing import Any

import torch
import torch.distributed as dist
import xxhash
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from anyshard.comm.group import Group, gather_values


class MeshContext:
    """One object stands for all meshes over the same process groups, so they can be compared by identity."""

    def __init__(self, mesh: DeviceMesh, groups: tuple[Group, ...]) -> None:
        self.mesh, self.groups = mesh, groups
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
        """Every rank's value, in row-major order. It must fit in JSON."""
        return gather_values(self.groups, self.device, value)

    def require_same(self, what: str, value: Any) -> None:
        """Raises on every rank unless all give the same value."""
        self.check_same(what, self.all_gather_json(value))

    def require_same_entries(self, what: str, entries: dict[str, Any]) -> None:
        """As `require_same`, but the error names the first entry that differs."""
        if len(set(self.all_gather_json(xxhash.xxh3_128_hexdigest(json.dumps(entries).encode())))) == 1:
            return
        everyone = self.all_gather_json(entries)
        for name in dict.fromkeys(name for each in everyone for name in each):
            self.check_same(f"{name} of {what}", [each.get(name) for each in everyone])

    @staticmethod
    def check_same(what: str, values: list[Any]) -> None:
        for rank, value in enumerate(values):
            if value != values[0]:
                raise ValueError(f"the ranks disagree on {what}: rank 0 has {values[0]}, rank {rank} has {value}")

    @contextmanager
    def shared_errors(self) -> Iterator[None]:
        """Wraps a step that has no collectives. If it raises on any rank, it raises on all."""
        error = report = None
        try:
            yield
        except Exception as caught:
            kinds = [(kind.__module__, kind.__name__) for kind in type(caught).__mro__]
            error, report = caught, [kinds, str(caught), caught.errno if isinstance(caught, OSError) else None]
        failed = torch.tensor([error is not None], device=self.device)
        self.all_reduce(failed, "max")
        if failed:
            rank, first = next((rank, each) for rank, each in enumerate(self.all_gather_json(report)) if each)
            if error is None or json.loads(json.dumps(report)) != first:
                error = _rebuild(*first[:2])
                if isinstance(error, OSError):
                    error.errno = first[2]
                error.add_note(f"This happened on rank {rank}.")
            raise error


class SingleProcess:
    """Agrees with itself, in a process that has no others."""

    size, rank = 1, 0
    shared_errors = staticmethod(nullcontext)

    def all_gather_json(self, value: Any) -> list[Any]:
        return [value]

    def require_same(self, what: str, value: Any) -> None:
        pass

    require_same_entries = require_same


def _rebuild(kinds: list[list[str]], message: str) -> Exception:
    """As the nearest of the error's classes that is loaded here, so that `except` acts alike on all ranks."""
    for module, name in kinds:
        kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
        if isinstance(kind, type) and issubclass(kind, Exception):
            with suppress(TypeError):  # a few kinds take more than a message
                return kind(message)
    return RuntimeError(message)


_groups: weakref.WeakKeyDictionary[dist.ProcessGroup, Group] = weakref.WeakKeyDictionary()
_context: weakref.WeakValueDictionary[object, MeshContext] = weakref.WeakValueDictionary()
_recent: dict[int, tuple[DeviceMesh, MeshContext]] = {}
_RECENT_MESHES = 64


def context_of(mesh: DeviceMesh) -> MeshContext:
    if known := _recent.get(id(mesh)):
        return known[1]
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"expected a DeviceMesh, such as anyshard.init() returns, not {type(mesh).__name__}")
    if mesh.get_coordinate() is None:
        raise ValueError(f"rank {dist.get_rank()} is not part of {mesh}")
    for group in mesh.get_all_groups():
        if group not in _groups:
            _groups[group] = Group(group)
    groups = tuple(_groups[group] for group in mesh.get_all_groups())
    context = _context.setdefault((groups, mesh.device_type), MeshContext(mesh, groups))
    if len(_recent) == _RECENT_MESHES:
        _recent.clear()
    _recent[id(mesh)] = mesh, context
    return context


def single_axis_context(mesh: DeviceMesh, what: str) -> MeshContext:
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
