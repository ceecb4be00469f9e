"""Lets Adam and AdamW work on local tensors. On the CPU they take ten ops for each parameter, each with its overhead.

Their functional form has no `__torch_function__` hook, so it is wrapped where the optimizers look it up.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.tensor.memory import Memory
from anyshard.tensor.nesting import tensors_in
from anyshard.tensor.subclass import ShardedTensor

_adam = _torch.adam_module.adam
_PER_ELEMENT = 5  # the first arguments: parameters, gradients and three kinds of moments


@functools.wraps(_adam)
def _adam_on_local_tensors(*args: Any, **kwargs: Any) -> None:
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or len(args) < _PER_ELEMENT:
        return _adam(*args, **kwargs)
    lists = [each for each in args[:_PER_ELEMENT] if each]
    if not lists or ShardedTensor not in set(map(type, lists[0])) or not all(map(_are_alike, zip(*lists))):
        return _adam(*args, **kwargs)
    if ShardedTensor in set(map(type, tensors_in([args[_PER_ELEMENT:], kwargs]))):  # such as a learning rate
        return _adam(*args, **kwargs)
    local_lists = [[x._local if type(x) is ShardedTensor else x for x in each] for each in args[:_PER_ELEMENT]]
    written = [x for each in lists for x in each if type(x) is ShardedTensor]
    for x in written:
        x._memory.writes += 1
    _torch.increment_versions([x for x in lists[0] if type(x) is ShardedTensor])
    return _adam(*local_lists, *args[_PER_ELEMENT:], **kwargs)


def _are_alike(tensors: Sequence[Tensor]) -> bool:
    """Whether a parameter and its companions are all plain, or all sharded so that their local tensors match."""
    first = tensors[0]
    if type(first) is not ShardedTensor:
        return ShardedTensor not in map(type, tensors)
    elements = first._spec.elements
    for x in tensors:
        if type(x) is not ShardedTensor or x._spec.elements != elements or type(x._memory) is not Memory:
            return False
    return elements is not None


_torch.adam_module.adam = _adam_on_local_tensors
