"""One call of an op, with each tensor reduced to what all ranks know about it."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any

import torch

from anyshard import _torch
from anyshard.layout import Layout, ResolvedShard, Shape

Arguments = dict[str, Any]
Slot = str | tuple[str, int]  # an argument's name, and the position if it is a list


class Operand:
    """A tensor argument without its values: the global shape, strides, storage offset, dtype and layout."""

    __slots__ = ("dtype", "layout", "offset", "shape", "strides")

    def __init__(self, shape: Shape, strides: Shape, offset: int, dtype: torch.dtype, layout: Layout) -> None:
        self.shape = shape
        self.strides = strides
        self.offset = offset
        self.dtype = dtype
        self.layout = layout

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.dtype.itemsize

    @property
    def is_expanded(self) -> bool:
        return is_expanded(self.shape, self.strides)

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, dense_strides(self.shape))
        return 0 in self.shape or all(size == 1 or stride == dense for size, stride, dense in steps)

    @property
    def order(self) -> Shape | None:
        """The dims from outermost in memory to innermost, or None if that is their own order."""
        return memory_order(self.shape, self.strides)

    def dim(self, dim: int) -> int:
        """The non-negative form of a dim argument. As in torch, a scalar accepts 0 and -1."""
        count = max(self.ndim, 1)
        if not -count <= dim < count:
            raise IndexError(f"Dimension out of range: a tensor of shape {self.shape} has no dim {dim}")
        return dim % count

    def dims(self, dims: int | Sequence[int] | None) -> list[int]:
        """The dims that a reduction's argument stands for: None and [] mean all."""
        listed: Sequence[int]
        if isinstance(dims, int):
            listed = [dims]
        elif dims:
            listed = dims
        else:
            listed = range(self.ndim)
        wrapped = [self.dim(dim) for dim in listed]
        if len(set(wrapped)) < len(wrapped):
            raise RuntimeError(f"a dim appears multiple times in {dims}")
        return wrapped if self.ndim else []

    def is_sharded(self, dims: Sequence[int]) -> bool:
        """Whether the ranks hold different elements along one of these dims."""
        if 0 in self.shape:
            return False
        return any(isinstance(placement, ResolvedShard) and placement.dim in dims for placement in self.layout)

    def on_meta(self, strides: Shape | None = None) -> torch.Tensor:
        """A tensor like this one on the meta device, with other strides if they are given."""
        if not strides:
            strides = self.strides
        reach = self.offset + 1 + sum(max(size - 1, 0) * stride for size, stride in zip(self.shape, strides))
        return torch.empty(reach, dtype=self.dtype, device="meta").as_strided(self.shape, strides, self.offset)


def is_expanded(shape: Shape, strides: Shape) -> bool:
    """Whether several elements share one place in memory."""
    return 0 not in shape and any(size > 1 and not step for size, step in zip(shape, strides))


def memory_order(shape: Shape, strides: Shape) -> Shape | None:
    """The dims from outermost in memory to innermost, or None if that is their own order."""
    # Dims of one element and broadcast dims say nothing about the order, so they stay where they are.
    significant = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim]]
    by_stride = sorted(significant, key=lambda dim: -strides[dim])
    if by_stride == significant:
        return None
    replacement = dict(zip(significant, by_stride))
    return tuple(replacement.get(dim, dim) for dim in range(len(shape)))


def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    """The strides of a tensor with no gaps, whose dims lie in this memory order. None means contiguous."""
    strides = [0] * len(shape)
    step = 1
    for dim in reversed(order if order else range(len(shape))):
        strides[dim] = step
        if shape[dim]:
            step *= shape[dim]
    return tuple(strides)


def slots(arguments: Arguments, names: Sequence[str], kind: type) -> Iterator[tuple[Slot, Any]]:
    """Yields each value of this type among the named arguments, lists included, with its slot."""
    for name in names:
        value = arguments.get(name)
        if isinstance(value, kind):
            yield name, value
        elif isinstance(value, (list, tuple)):
            yield from (((name, i), item) for i, item in enumerate(value) if isinstance(item, kind))


def replaced(arguments: Arguments, values: dict[Slot, Any]) -> Arguments:
    """A copy of the arguments, with new values in these slots."""
    result = dict(arguments)
    for slot, value in values.items():
        if isinstance(slot, str):
            result[slot] = value
        else:
            name, i = slot
            result[name] = [*result[name][:i], value, *result[name][i + 1 :]]
    return result


def name_of(slot: Slot) -> str:
    return slot if isinstance(slot, str) else slot[0]


class Call:
    """An op and its arguments by name, with an `Operand` in place of each tensor."""

    def __init__(self, op: _torch.Op, given: Arguments, describe: Callable[[torch.Tensor], Operand]) -> None:
        self.op = op
        self.signature = _torch.signature(op)
        tensors = slots(given, self.signature.tensors, torch.Tensor)
        self.operands: dict[Slot, Operand] = {slot: describe(tensor) for slot, tensor in tensors}
        self.given = replaced(given, self.operands)  # without defaults
        self.arguments = self.signature.defaults | self.given
        self.written = [slot for slot in self.operands if name_of(slot) in self.signature.written]

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def get(self, name: str) -> Any:
        return self.arguments.get(name)

    @property
    def name(self) -> str:
        """The op's name, without its namespace or the mark of an in-place form."""
        name = self.signature.name.partition("::")[2]
        return name if name.endswith("__") else name.removesuffix("_")

    @property
    def first(self) -> Operand:
        """The first tensor argument."""
        return next(iter(self.operands.values()))

    @property
    def requested_dtype(self) -> torch.dtype:
        """The `dtype` argument if one is given, and otherwise the first tensor's dtype."""
        dtype = self.arguments.get("dtype")
        return self.first.dtype if dtype is None else dtype

    @cached_property
    def on_meta(self) -> Any:
        """What the op returns for tensors with no data. It is quick for views, but not for every op."""
        return self.op(**replaced(self.given, {slot: x.on_meta() for slot, x in self.operands.items()}))

    def check_arguments(self) -> None:
        """Raises torch's own error if the arguments are invalid, by running the op on the meta device."""
        _ = self.on_meta
