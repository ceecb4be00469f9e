"""Tracks which of a compiled graph's arguments and results view each other.

The compiler sees only local tensors, and whether those overlap differs between the ranks. So it is judged by `Memory`.
A graph names a memory by its origin: the one that stood in its place when the graph was compiled. torch tells a
subclass nothing of a call but through a guard, so that is where each call's arguments are recorded.
"""

import weakref
from collections.abc import Sequence

from anyshard import _torch
from anyshard.tensor.compiling import refusal
from anyshard.tensor.memory import Memory
from anyshard.tensor.subclass import ShardedTensor

# By the origin of an argument: the memory that the latest call gave in its place.
_given: weakref.WeakKeyDictionary[Memory, weakref.ref[Memory]] = weakref.WeakKeyDictionary()
# The origins of the gradients that backward graphs are given. Those calls have no guards.
_of_gradients: weakref.WeakSet[Memory] = weakref.WeakSet()
# By the origin of a result: the memory that the latest call made for it, and the results that have got that.
_made: weakref.WeakKeyDictionary[Memory, tuple[Memory, set[int]]] = weakref.WeakKeyDictionary()
# By tracing pass: the origins of the graph's arguments.
_origins: weakref.WeakKeyDictionary[object, list[Memory]] = weakref.WeakKeyDictionary()


class CopiedView(Memory):
    """The memory of a result that stands for a view of an argument, but has left its graph as a copy."""

    __slots__ = ()

    def __init__(self) -> None:
        super().__init__()
        self.has_hidden_views = True  # so that it is not kept as a gradient, which is written to

    def written(self) -> None:
        raise RuntimeError(
            "cannot write to a view of a sharded tensor that has left a compiled graph as a copy, since its base would "
            "miss the write: clone it, or make the view and the write within one graph"
        )


class ArgumentMemory(Memory):
    """The memory of an argument while a graph is traced. The graph knows of no other view of it."""

    __slots__ = ("is_mirror", "is_written", "real_origin")

    def __init__(self, real_origin: Memory, is_mirror: bool, is_written: bool) -> None:
        super().__init__()
        self.real_origin, self.is_mirror, self.is_written = real_origin, is_mirror, is_written
        _origins_of_arguments()  # a graph that writes nothing needs the guard too, for the results that are views

    def written(self) -> None:
        if self.is_mirror:
            raise refusal("a write to an argument that is a view which had to move data", "pass its base, or a clone")
        if _origins_of_arguments().count(self.real_origin) > 1:
            raise refusal("a write to a sharded argument that another argument views", "pass only one of them")
        self.is_written = True
        super().written()


def _origins_of_arguments() -> list[Memory]:
    """Those of the graph that the running pass traces, if there is one. The first call in a pass adds the guard."""
    tracing_pass = _torch.tracing_pass()
    if tracing_pass is None:
        return []
    if tracing_pass not in _origins:
        _origins[tracing_pass] = _guard_arguments()
    return _origins[tracing_pass]


def _guard_arguments() -> list[Memory]:
    """Ties the graph that is being traced to the way in which its arguments view each other. Returns their origins."""
    arguments = _torch.GraphArguments(ShardedTensor)
    origins = [x._memory.origin for x in arguments.tensors]
    sharing = _first_occurrences(origins)

    def accept(*tensors: ShardedTensor) -> bool:
        memories = [x._memory.origin for x in tensors]
        _given.update(zip(origins, map(weakref.ref, memories)))
        return _first_occurrences(memories) == sharing

    if origins:
        accept(*arguments.tensors)
        arguments.add_guard(accept, "the same sharded arguments view each other")
    return origins


def _first_occurrences(memories: Sequence[Memory]) -> list[int]:
    """For each memory, the position at which it first occurs."""
    first: dict[Memory, int] = {}
    return [first.setdefault(memory, position) for position, memory in enumerate(memories)]


def note_gradient(stand_in: ShardedTensor) -> None:
    """Records that a backward graph is compiled with this tensor for one of its arguments."""
    _of_gradients.add(stand_in._memory)


def memory_of_result(origin: Memory, is_copy: bool, result_id: int) -> Memory:
    """The memory for a result of the graph that has just run. `result_id` tells it from the graph's other results."""
    views_argument = origin in _given or origin in _of_gradients
    if is_copy:
        return CopiedView() if views_argument else Memory()
    if views_argument:
        memory = (_given[origin]() if origin in _given else None) or Memory()
        memory.has_hidden_views = True
        return memory
    # A call gives each result once, so one that comes again belongs to the next call.
    if origin not in _made or result_id in _made[origin][1]:
        _made[origin] = Memory(), set()
    memory, result_ids = _made[origin]
    result_ids.add(result_id)
    memory.has_hidden_views = len(result_ids) > 1
    return memory
