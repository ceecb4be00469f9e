"""Keeps a view true to its base when the view had to be a copy.

Indexing one element of a sharded tensor, or a reshape that no layout can follow, has to move data. The copy is
then a mirror: it is refreshed when read after its base has changed, and written back when it changes itself.
All ranks run the same ops, so they agree on when that is.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.layout import Indices, without_partial
from anyshard.tensor.compiling import Output, once_in_graph, opaque
from anyshard.tensor.redistribution import is_local_change, redistribute_local
from anyshard.tensor.rules import put, take
from anyshard.tensor.tensor_spec import Spec, in_order


class Memory:
    """Counts the writes to a tensor's memory. A tensor and all its true views share one."""

    __slots__ = ("__weakref__", "has_hidden_views", "idle_writes", "is_result", "writes")

    def __init__(self) -> None:
        self.writes = 0
        self.idle_writes = 0  # those that may have changed nothing, as when a compiled graph takes it as an argument
        self.is_result = False  # of the graph that it was traced in
        self.has_hidden_views = False  # views that a compiled graph made, which autograd does not know to be views

    @property
    def origin(self) -> "Memory":
        """The memory that this is, or that it mirrors in the end."""
        return self

    def refresh(self) -> None:
        """Brings the values up to date, and so must precede each read. Only a mirror can be out of date."""

    def written(self) -> None:
        """Records a write, and so must follow each one: that is how mirrors learn that they are out of date."""
        self.writes += 1


class Unwrapped(NamedTuple):
    """The parts of a sharded tensor, without the subclass, so that working with them dispatches nothing."""

    local: Tensor
    spec: Spec
    memory: Memory

    def redistributed(self, to: Spec) -> Tensor:
        """The local tensor in the layout of `to`. It may share memory with `local`."""
        source = self.spec.layout

        def move(inputs: list[Tensor]) -> list[Tensor]:
            return [redistribute_local(inputs[0], to.context, to.shape, source, to.layout)]

        def record() -> Tensor:
            return opaque(move, [self.local], [Output(to.local_shape, self.local.dtype)])[0]

        if not _torch.is_traced(self.local) or is_local_change(source, to.layout):
            return move([self.local])[0]
        if to.layout == without_partial(source):
            # The backward pass often needs a sum that the forward pass has reduced. Keeping it takes no more memory.
            return once_in_graph((self.memory, self.memory.writes, _torch.version(self.local), self.spec), record)
        return record()


class Mirror(Memory, ABC):
    """The memory of a view that had to be a copy. It keeps the copy and its base equal."""

    __slots__ = ("_base", "_base_writes_seen", "local")

    def __init__(self, base: Unwrapped, local: Tensor) -> None:
        super().__init__()
        self._base = base
        self.local = local
        self._base_writes_seen = base.memory.writes

    @property
    def origin(self) -> Memory:
        return self._base.memory.origin

    @abstractmethod
    def _read_base(self) -> Tensor:
        """The values that the copy should have."""

    @abstractmethod
    def _write_base(self) -> None:
        """Gives the base the copy's values."""

    def refresh(self) -> None:
        self._base.memory.refresh()
        if self._base_writes_seen != self._base.memory.writes:
            with torch.inference_mode(self.local.is_inference()), torch.no_grad():
                self.local.copy_(self._read_base())
            self._base_writes_seen = self._base.memory.writes
            self.writes += 1

    def written(self) -> None:
        base = self._base
        if base.spec.is_expanded:
            raise RuntimeError("cannot write through a view that had to gather an expanded tensor: clone it first")
        with torch.inference_mode(base.local.is_inference()), torch.no_grad():
            self._write_base()
        base.memory.written()
        self._base_writes_seen = base.memory.writes
        self.writes += 1


class CopyMirror(Mirror):
    """Mirrors all of its base, in another layout or memory order."""

    __slots__ = ("_convert", "_spec")

    def __init__(
        self, base: Unwrapped, local: Tensor, spec: Spec, convert: Callable[[Tensor], Tensor] = lambda values: values
    ) -> None:
        """`convert`, such as conjugation, is applied to values going either way, so it must be its own inverse."""
        super().__init__(base, local)
        self._spec = spec
        self._convert = convert

    def _read_base(self) -> Tensor:
        return self._convert(self._base.redistributed(self._spec))

    def _write_base(self) -> None:
        values = Unwrapped(self.local, self._spec, self).redistributed(self._base.spec)
        self._base.local.copy_(self._convert(values))


class SelectionMirror(Mirror):
    """Mirrors some positions along one dim of its base's local tensor."""

    __slots__ = ("_dim", "_positions")

    def __init__(self, base: Unwrapped, dim: int, positions: Indices) -> None:
        super().__init__(base, in_order(take(base.local, dim, positions).clone(), base.spec.order))
        self._dim, self._positions = dim, positions

    def _read_base(self) -> Tensor:
        return take(self._base.local, self._dim, self._positions)

    def _write_base(self) -> None:
        put(self._base.local, self._dim, self._positions, self.local)


def owned(result: Tensor, source: Tensor) -> Tensor:
    """Returns `result` in contiguous memory that it does not share with `source`, copying only if it must."""
    is_shared = _torch.is_traced(result) or result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()
    return result.clone(memory_format=torch.contiguous_format) if is_shared else result.contiguous()
