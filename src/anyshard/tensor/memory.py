"""Keeps a view true to its base when the view had to be a copy.

Indexing one element of a sharded tensor, or a reshape that no layout can follow, has to move data. The copy is
then a mirror: it is refreshed when read after its base has changed, and written back when it changes itself.
All ranks run the same ops, so they agree on when that is.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard.tensor.redistribution import redistribute_local
from anyshard.tensor.spec import Spec


class Memory:
    """Counts the writes to a tensor's memory. A tensor and all its true views share one."""

    __slots__ = ("writes",)

    def __init__(self) -> None:
        self.writes = 0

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
        return redistribute_local(self.local, to.context, to.shape, self.spec.layout, to.layout)


class Mirror(Memory):
    """The memory of a view that had to be a copy. It keeps the copy and its base equal."""

    __slots__ = ("_base", "_base_writes_seen", "_convert", "_local", "_spec")

    def __init__(
        self, base: Unwrapped, local: Tensor, spec: Spec, convert: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """`convert`, such as conjugation, is applied to values going either way, so it must be its own inverse."""
        super().__init__()
        self._base = base
        self._local = local
        self._spec = spec
        self._convert = convert
        self._base_writes_seen = base.memory.writes

    def refresh(self) -> None:
        self._base.memory.refresh()
        if self._base_writes_seen != self._base.memory.writes:
            self._copy(self._local, self._base.redistributed(self._spec))
            self._base_writes_seen = self._base.memory.writes
            self.writes += 1

    def written(self) -> None:
        base = self._base
        if base.spec.is_expanded:
            raise RuntimeError("cannot write through a view that had to gather an expanded tensor: clone it first")
        self._copy(base.local, Unwrapped(self._local, self._spec, self).redistributed(base.spec))
        base.memory.written()
        self._base_writes_seen = base.memory.writes
        self.writes += 1

    def _copy(self, destination: Tensor, values: Tensor) -> None:
        with torch.inference_mode(destination.is_inference()), torch.no_grad():
            destination.copy_(self._convert(values) if self._convert else values)
