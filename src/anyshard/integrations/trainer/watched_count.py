"""Finds out whether a loss is divided by `num_items_in_batch`."""

from typing import Any

from torch import Tensor

from anyshard import _torch
from anyshard.tensor import tensors_in


class WatchedCount(Tensor):
    """A count that notes its use. Many models take that argument, and ignore it."""

    is_used = False

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") != "__get__":  # a look at its shape or its device
            for each in tensors_in([args, kwargs]):
                if isinstance(each, cls):
                    each.is_used = True
        with _torch.without_torch_function():
            return func(*args, **kwargs or {})
