"""Keeps a view true to its base when the view had to be a copy.

Indexing one element of a sharded tensor, or a reshape that no cut can follow, has to move data. The copy is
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
    """Shared by a tensor and all its true views."""

    __slots__ = ("writes",)

    def __init__(self) -> None:
        self.writes = 0

    def refresh(self) -> None:
        """Call before a read."""

    def written(self) -> None:
        """Call after a write."""
        self.writes += 1


class Unwrapped(NamedTuple):
    """A tensor without its wrapper."""

    local: Tensor
    spec: Spec
    memory: Memory

    def redistributed(self, to: Spec) -> Tensor:
        return redistribute_local(self.local, to.context, to.shape, self.spec.layout, to.layout)


class Mirror(Memory):
    __slots__ = ("_base", "_convert", "_local", "_seen", "_spec")

    def __init__(
        self, base: Unwrapped, local: Tensor, spec: Spec, convert: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        """`convert`, such as conjugation, is its own inverse."""
        super().__init__()
        self._base, self._local, self._spec, self._convert = base, local, spec, convert
        self._seen = base.memory.writes

    def refresh(self) -> None:
        self._base.memory.refresh()
        if self._seen != self._base.memory.writes:
            self._copy(self._local, self._base.redistributed(self._spec))
            self._seen = self._base.memory.writes
            self.writes += 1

    def written(self) -> None:
        base = self._base
        if base.spec.is_expanded:
            raise RuntimeError("cannot write through a view that had to gather an expanded tensor: clone it first")
        self._copy(base.local, Unwrapped(self._local, self._spec, self).redistributed(base.spec))
        base.memory.written()
        self._seen = base.memory.writes
        self.writes += 1

    def _copy(self, destination: Tensor, values: Tensor) -> None:
        with torch.inference_mode(destination.is_inference()), torch.no_grad():
            destination.copy_(self._convert(values) if self._convert else values)
