"""Keeps autograd from holding on to gathered parameters. It saves where they lie, and they are gathered again."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.utils import checkpoint

from anyshard import _torch
from anyshard.layout import Shape
from anyshard.parallel.data.sharding.blocks import GatheredWeight

_MODIFIED = "{} that the backward pass needs has been modified by an inplace operation since the forward pass"


class _InBlock(NamedTuple):
    block: int
    version: int
    shape: Shape
    strides: Shape
    offset: int


class _Kept(NamedTuple):
    """Any other tensor. Under hooks, autograd no longer checks its version."""

    tensor: Tensor
    version: int


class Saver:
    """The hooks on the tensors that one forward pass saves for its backward pass."""

    def __init__(
        self,
        block_in: Callable[[Tensor], int | None],
        version_of: Callable[[int], int],
        gather: Callable[[int], Tensor],
    ) -> None:
        """`block_in` gives the index of the gathered block that a tensor is a view of. The others take that index."""
        self._block_in, self._version_of, self._gather = block_in, version_of, gather
        self._outer = _torch.saved_tensor_hooks()  # such as the caller's `save_on_cpu`, which ours would hide

    def hooks(self) -> AbstractContextManager[None]:
        # A checkpoint keeps nothing, and must see the same tensors as when it runs the code again without us.
        if self._outer and getattr(self._outer[0], "__module__", None) == checkpoint.__name__:
            return nullcontext()
        return saved_tensors_hooks(self._pack, self._unpack)

    def _pack(self, tensor: Tensor) -> Any:
        is_plain = type(tensor) in (Tensor, GatheredWeight) and tensor.layout is torch.strided and not tensor.is_conj()
        index = self._block_in(tensor) if is_plain else None
        if index is not None:
            return _InBlock(
                index, self._version_of(index), tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset())
            )
        if self._outer:
            return [self._outer[0](tensor)]
        return _Kept(tensor.detach(), _torch.version(tensor))

    def _unpack(self, saved: Any) -> Tensor:
        if isinstance(saved, _InBlock):
            if self._version_of(saved.block) != saved.version:
                raise RuntimeError(_MODIFIED.format("a parameter"))
            return self._gather(saved.block).as_strided(saved.shape, saved.strides, saved.offset)
        if self._outer:
            return self._outer[1](saved[0])
        if _torch.version(saved.tensor) != saved.version:
            raise RuntimeError(_MODIFIED.format(f"a tensor of shape {tuple(saved.tensor.shape)}"))
        return saved.tensor
