"""Starts Triton kernels with little work on the CPU, which otherwise takes longer than a product of a few rows."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyshard._buffers import check_storage

_ALIGNMENT = 16  # Triton compiles another kernel for an address that is no multiple of this


class Launch:
    """A kernel with its grid, and all its arguments but the tensors, which come first.

    Every call must give tensors of the same dtypes and device, which have been through `readable`.
    """

    def __init__(self, kernel: Any, grid: tuple[int, int], **arguments: Any) -> None:
        self.kernel, self.grid, self.arguments = kernel, (*grid, 1), arguments
        self._values = [arguments[name] for name in kernel.arg_names if name in arguments]
        self._start: Callable[..., None] | None = None

    def __call__(self, *tensors: Tensor | None) -> None:
        device = tensors[0].get_device()  # type: ignore[union-attr]
        if self._start is not None and device == torch.cuda.current_device():
            return self._start(*tensors, *self._values)
        with torch.cuda.device_of(tensors[0]):
            if compiled := self.kernel[self.grid](*tensors, **self.arguments):  # Triton's interpreter gives none
                self._start = compiled[self.grid]
        return None


def readable(tensor: Tensor | None) -> Tensor | None:
    """The tensor, or a copy, in a form that the kernels read."""
    if tensor is None:
        return None
    address = tensor.data_ptr()
    if not address or tensor.untyped_storage().nbytes() < tensor.nbytes:
        check_storage(tensor)
    if tensor.is_contiguous() and not address % _ALIGNMENT and not tensor.is_neg():
        return tensor
    return tensor.resolve_neg().clone(memory_format=torch.contiguous_format)
