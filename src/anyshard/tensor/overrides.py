"""Replacements for the torch functions that would go wrong on a sharded tensor before they dispatch any op."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from anyshard.tensor.spec import replicated, spec_of
from anyshard.tensor.subclass import ShardedTensor, wrap


def _tensor_split(input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Gathers a sharded tensor of indices first, because torch reads its memory directly."""

    def plain(value: Any) -> Any:
        return value.full_tensor().cpu() if isinstance(value, ShardedTensor) else value

    return torch.tensor_split(input, *map(plain, args), **{name: plain(value) for name, value in kwargs.items()})


def _one_hot(input: Tensor, num_classes: int = -1) -> Tensor:
    """Checks the classes first, because torch leaves that check out for a subclass."""
    is_invalid = input < 0
    if num_classes >= 0:
        is_invalid = is_invalid | (input >= num_classes)
    if is_invalid.any():
        raise RuntimeError("one_hot: class values must be non-negative and smaller than num_classes")
    return torch.nn.functional.one_hot(input, num_classes)


def _new_tensor(like: ShardedTensor, data: Any, *, requires_grad: bool = False, **options: Any) -> Tensor:
    """Makes a replicated tensor on the mesh of `like`."""
    context = like._spec.context
    if isinstance(data, ShardedTensor):
        data = data.tolist()
    local = like._local.new_tensor(data, **options).contiguous()
    spec = spec_of(context, tuple(local.shape), local.dtype, replicated(context))
    return wrap(local, spec).requires_grad_(requires_grad)


def _needs_memory(*args: Any, **kwargs: Any) -> NoReturn:
    raise RuntimeError("a ShardedTensor has no memory of its own: use its to_local() or full_tensor()")


_NEED_MEMORY = (Tensor.share_memory_, Tensor.apply_, Tensor.map_, Tensor.map2_, Tensor.__dlpack__)
OVERRIDES: dict[object, Callable[..., Any]] = {
    torch.tensor_split: _tensor_split,
    Tensor.tensor_split: _tensor_split,
    torch.nn.functional.one_hot: _one_hot,
    Tensor.new_tensor: _new_tensor,
    **dict.fromkeys(_NEED_MEMORY, _needs_memory),
}
