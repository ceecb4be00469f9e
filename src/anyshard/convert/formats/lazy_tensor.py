"""A tensor that is read only in the parts that are asked for.

transformers converts a checkpoint's weights with torch functions that only move values around. Run on these
tensors, the same code reads nothing, and says where each part of its result lies in the files.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from math import prod
from typing import Any

import torch
from torch import Tensor

from anyshard.layout import Box, Ranges, Shape, intersect, total, whole
from anyshard.tensor import take, take_box

# Fills a tensor with the elements in a box.
Read = Callable[[Box, Tensor], None]


class LazyTensor:
    def __init__(self, shape: Shape, dtype: torch.dtype, read: Read) -> None:
        self.shape, self.dtype, self.ndim, self._read = torch.Size(shape), dtype, len(shape), read

    def read(self, box: Box, out: Tensor) -> None:
        """Fills `out` with the elements in `box`."""
        if not out.numel():
            return
        if out.dtype == self.dtype:
            self._read(box, out)
        else:
            out.copy_(self.copy_of(box))

    def copy_of(self, box: Box) -> Tensor:
        result = torch.empty(tuple(map(total, box)), dtype=self.dtype)
        self.read(box, result)
        return result

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def contiguous(self) -> "LazyTensor":
        return self

    def to(self, dtype: torch.dtype) -> "LazyTensor":
        """Keeps the stored dtype, which is converted once the values are read."""
        return self

    def narrow(self, dim: int, start: int, length: int) -> "LazyTensor":
        def read(box: Box, out: Tensor) -> None:
            self.read(_replaced(box, dim, _shifted(box[dim], start)), out)

        return LazyTensor(_replaced(self.shape, dim, length), self.dtype, read)

    def __getitem__(self, index: slice | tuple[slice, ...]) -> "LazyTensor":
        result = self
        for dim, part in enumerate(index if isinstance(index, tuple) else (index,)):
            if not isinstance(part, slice) or part.step not in (None, 1):
                raise NotImplementedError(f"indexing with {part}")
            kept = range(self.shape[dim])[part]
            result = result.narrow(dim, kept.start, len(kept))
        return result

    def split(self, sizes: Sequence[int], dim: int = 0) -> list["LazyTensor"]:
        if sum(sizes) != self.shape[dim]:
            raise ValueError(f"a size of {self.shape[dim]} cannot be divided into {list(sizes)}")
        return [self.narrow(dim, start, stop - start) for start, stop in pairwise([0, *accumulate(sizes)])]

    def chunk(self, chunks: int, dim: int = 0) -> list["LazyTensor"]:
        return self.split([part.shape[dim] for part in self._meta().chunk(chunks, dim)], dim)

    def transpose(self, dim0: int, dim1: int) -> "LazyTensor":
        def swapped(values: Sequence[Any]) -> tuple[Any, ...]:
            return _replaced(_replaced(values, dim0, values[dim1]), dim1, values[dim0])

        def read(box: Box, out: Tensor) -> None:
            self.read(swapped(box), out.transpose(dim0, dim1))

        return LazyTensor(swapped(self.shape), self.dtype, read)

    def index_select(self, dim: int, index: Tensor) -> "LazyTensor":
        """A part of the result is read through the stretch of this tensor that covers it."""

        def read(box: Box, out: Tensor) -> None:
            wanted = take(index, 0, box[dim])
            first, last = map(int, wanted.aminmax())
            out.copy_(self.copy_of(_replaced(box, dim, [(first, last + 1)])).index_select(dim, wanted - first))

        return LazyTensor(_replaced(self.shape, dim, len(index)), self.dtype, read)

    def unsqueeze(self, dim: int) -> "LazyTensor":
        dim %= self.ndim + 1

        def read(box: Box, out: Tensor) -> None:
            self.read([*box[:dim], *box[dim + 1 :]], out.squeeze(dim))

        return LazyTensor(self._meta().unsqueeze(dim).shape, self.dtype, read)

    def reshape(self, *sizes: Any) -> "LazyTensor":
        """A part of the result is read through the rows of this tensor that hold its own rows."""
        shape = self._meta().reshape(*sizes).shape
        old_row, new_row = prod(self.shape[1:]), prod(shape[1:])

        def read(box: Box, out: Tensor) -> None:
            for (start, stop), part in zip(box[0], out.split([stop - start for start, stop in box[0]])):
                first, skipped = divmod(start * new_row, old_row)
                last = (stop * new_row - 1) // old_row
                flat = self.copy_of([[(first, last + 1)], *whole(self.shape[1:])]).flatten()
                rows = flat.narrow(0, skipped, len(part) * new_row).view(len(part), *shape[1:])
                part.copy_(take_box(rows, [[(0, len(part))], *box[1:]]))

        return LazyTensor(shape, self.dtype, read)

    view = reshape

    def unflatten(self, dim: int, sizes: Sequence[int]) -> "LazyTensor":
        return self.reshape(self._meta().unflatten(dim, sizes).shape)

    def _meta(self) -> Tensor:
        """A stand-in on which torch works out a shape, and checks the arguments."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    @staticmethod
    def cat(parts: Sequence["LazyTensor"], dim: int = 0) -> "LazyTensor":
        if len({part.dtype.is_floating_point for part in parts}) > 1:
            raise ValueError("some of them are integers, and others floats")
        joined = torch.cat([part._meta() for part in parts], dim)
        spans = list(pairwise([0, *accumulate(part.shape[dim] for part in parts)]))

        def read(box: Box, out: Tensor) -> None:
            filled = 0
            for part, span in zip(parts, spans):
                if own := intersect(box[dim], [span]):
                    part.read(_replaced(box, dim, _shifted(own, -span[0])), out.narrow(dim, filled, total(own)))
                    filled += total(own)

        return LazyTensor(joined.shape, joined.dtype, read)

    @staticmethod
    def stack(parts: Sequence["LazyTensor"], dim: int = 0) -> "LazyTensor":
        return LazyTensor.cat([part.unsqueeze(dim) for part in parts], dim)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        if func is torch.split:  # whose own code passes its arguments on under other names
            return cls.split(args[0], args[1], options.get("dim", 0))
        return getattr(cls, func.__name__)(*args, **options)


def _replaced(values: Sequence[Any], position: int, value: Any) -> tuple[Any, ...]:
    result = list(values)
    result[position] = value
    return tuple(result)


def _shifted(ranges: Ranges, by: int) -> Ranges:
    return [(start + by, stop + by) for start, stop in ranges]
