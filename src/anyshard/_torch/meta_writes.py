"""Counts the writes to tensors on the meta device. One through `.data` leaves no other trace."""

import weakref
from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from anyshard._torch.patching import once
from anyshard._torch.tensors import wrap_kernel

_writes_by_storage: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _count_write(kernel: Callable[..., Tensor], /, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if type(tensor) in (Tensor, nn.Parameter) and tensor.is_meta and not tensor.is_sparse:
        storage = tensor.untyped_storage()
        _writes_by_storage[storage] = _writes_by_storage.get(storage, 0) + 1
    return kernel(tensor, *args, **kwargs)


def _count_calls(initializer: Any) -> None:
    """Changes the function in place, as other code may already hold it, and may pickle it by its name."""

    def run(*args: Any, _counted: Any, **kwargs: Any) -> Any:
        return _counted(*args, **kwargs)

    initializer.__wrapped__ = own = FunctionType(
        initializer.__code__, initializer.__globals__, argdefs=initializer.__defaults__
    )
    initializer.__code__, initializer.__kwdefaults__ = run.__code__, {"_counted": partial(_count_write, own)}


@once
def watch_meta_writes() -> None:
    """Modules are built before they are sharded, so this starts with the mesh."""
    for op in ("normal_", "uniform_", "zero_", "fill_.Scalar", "copy_"):
        wrap_kernel(op, "meta", _count_write)
    for initializer in (nn.init.trunc_normal_, nn.init.orthogonal_, nn.init.dirac_, nn.init.sparse_):
        _count_calls(initializer)  # these run no op on the meta device


def count_meta_writes(tensor: Tensor) -> int:
    return _writes_by_storage.get(tensor.untyped_storage(), 0)
