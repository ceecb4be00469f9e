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
# By the origin of a result: the memory that the latest call made for it, and whether each result so far shares that.
_made: weakref.WeakKeyDictionary[Memory, tuple[Memory, dict[int, bool]]] = weakref.WeakKeyDictionary()
# By tracing pass: the origins of the graph's arguments, and the positions of those that it writes to.
_origins: weakref.WeakKeyDictionary[object, tuple[list[Memory], set[int]]] = weakref.WeakKeyDictionary()


class CopiedView(Memory):
    """The memory of a result that stands for a view of an argument or of another result, but is a copy."""

    __slots__ = ("_base", "_base_writes")

    def __init__(self, base: Memory) -> None:
        super().__init__()
        self._base, self._base_writes = base, base.writes - base.idle_writes
        self.has_hidden_views = True  # so that it is not kept as a gradient, which is written to

    def refresh(self) -> None:
        if self._base.writes - self._base.idle_writes > self._base_writes:
            raise RuntimeError(
                "this view of a sharded tensor left a compiled graph as a copy, and its base has been written to "
                "since: clone it before the write, or make the view outside the graph"
            )

    def copied_back(self, memory: Memory) -> None:
        """torch may end a graph's write by copying the result to the argument, which outdates no other result."""
        self.refresh()
        memory.idle_writes += memory is self._base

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
        origins, written = _origins_of_arguments()
        if origins.count(self.real_origin) > 1:
            raise refusal("a write to a sharded argument that another argument views", "pass only one of them")
        if self.real_origin in origins:
            written.add(origins.index(self.real_origin))
            self.real_origin.writes += 1  # the guard counts the later calls
        self.is_written = True
        super().written()


def _origins_of_arguments() -> tuple[list[Memory], set[int]]:
    """Those of the graph that the running pass traces, if there is one. The first call in a pass adds the guard."""
    tracing_pass = _torch.tracing_pass()
    if tracing_pass is None:
        return [], set()
    if tracing_pass not in _origins:
        _origins[tracing_pass] = _guard_arguments()
    return _origins[tracing_pass]


def _guard_arguments() -> tuple[list[Memory], set[int]]:
    """Ties the graph that is being traced to the way in which its arguments view each other."""
    arguments = _torch.GraphArguments(ShardedTensor)
    origins = [x._memory.origin for x in arguments.tensors]
    sharing, written = _first_occurrences(origins), set[int]()

    def accept(*tensors: ShardedTensor) -> bool:
        memories = [x._memory.origin for x in tensors]
        _given.update(zip(origins, map(weakref.ref, memories)))
        for position in written:
            memories[position].writes += 1
        return _first_occurrences(memories) == sharing

    if origins:
        accept(*arguments.tensors)
        arguments.add_guard(accept, "the same sharded arguments view each other")
    return origins, written


def _first_occurrences(memories: Sequence[Memory]) -> list[int]:
    """For each memory, the position at which it first occurs."""
    first: dict[Memory, int] = {}
    return [first.setdefault(memory, position) for position, memory in enumerate(memories)]


def note_gradient(stand_in: ShardedTensor) -> None:
    """Records that a backward graph is compiled with this tensor for one of its arguments."""
    _of_gradients.add(stand_in._memory)


def memory_of_result(origin: Memory, is_copy: bool, result_id: int) -> Memory:
    """The memory for a result of the graph that has just run. `result_id` tells it from the graph's other results."""
    if origin in _given or origin in _of_gradients:
        memory = (_given[origin]() if origin in _given else None) or Memory()
        memory.has_hidden_views |= not is_copy
        return CopiedView(memory) if is_copy else memory
    if is_copy and not origin.is_result:  # then nothing else has its base
        return Memory()
    # A call gives each result once, so one that comes again belongs to the next call.
    if origin not in _made or result_id in _made[origin][1]:
        _made[origin] = Memory(), {}
    memory, are_views = _made[origin]
    are_views[result_id] = not is_copy
    memory.has_hidden_views = sum(are_views.values()) > 1
    return CopiedView(memory) if is_copy else memory
