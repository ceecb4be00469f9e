"""Every patch on torch that sharded tensors need. None changes what other tensors do."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from anyshard import _torch
from anyshard.tensor.flattening import coerce_tangent
from anyshard.tensor.memory import Memory
from anyshard.tensor.nesting import tensors_in
from anyshard.tensor.subclass import ShardedTensor

_PER_ELEMENT = 5  # Adam's first arguments: parameters, gradients and three kinds of moments
_replaced = WeakTensorKeyDictionary()  # gives the name of each parameter that a sharded one has replaced


def patch_torch() -> None:
    _torch.allow_foreach(ShardedTensor)
    _torch.forbid_swapping(ShardedTensor)
    _torch.check_assignments_to_data(_refuse_as_data)
    # The compiler asks the gradient, which may be plain. For any other subclass this declines, as if it were absent.
    Tensor.__coerce_same_metadata_as_tangent__ = coerce_tangent  # type: ignore[attr-defined]
    adam = _torch.adam_module.adam  # the functional form, which has no `__torch_function__` hook
    _torch.adam_module.adam = functools.wraps(adam)(lambda *args, **kwargs: _adam_on_local_tensors(adam, args, kwargs))


def _refuse_as_data(x: Tensor, value: Tensor) -> None:
    """torch would give the plain tensor the wrapper's memory, of which there is none, and crash on reading it."""
    if isinstance(value, ShardedTensor) and not isinstance(x, ShardedTensor):
        raise TypeError(
            "the data of a plain tensor cannot become a ShardedTensor: assign its full_tensor(), or replace the "
            "parameter itself, as in `module.weight = anyshard.distribute(module.weight, mesh, placements)`"
        )


def _adam_on_local_tensors(adam: Callable[..., None], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    """On the CPU, Adam and AdamW take ten ops for each parameter, and each would pay for the dispatch."""
    if torch.compiler.is_compiling() or torch.is_grad_enabled() or len(args) < _PER_ELEMENT:
        return adam(*args, **kwargs)
    lists = [each for each in args[:_PER_ELEMENT] if each]
    if not lists or ShardedTensor not in set(map(type, lists[0])) or not all(map(_are_alike, zip(*lists))):
        return adam(*args, **kwargs)
    if ShardedTensor in set(map(type, tensors_in([args[_PER_ELEMENT:], kwargs]))):  # such as a learning rate
        return adam(*args, **kwargs)
    local_lists = [[x._local if type(x) is ShardedTensor else x for x in each] for each in args[:_PER_ELEMENT]]
    written = [x for each in lists for x in each if type(x) is ShardedTensor]
    for x in written:
        x._memory.writes += 1
    _torch.increment_versions([x for x in lists[0] if type(x) is ShardedTensor])
    return adam(*local_lists, *args[_PER_ELEMENT:], **kwargs)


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


def refuse_optimizers_of(parameters: Iterable[tuple[str, Tensor]]) -> None:
    """Takes parameters that have been replaced. An optimizer that still has them would silently skip them."""
    _watch_optimizers()
    for name, parameter in parameters:
        _replaced[parameter] = name


@_torch.once
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


def _check_optimizer(optimizer: Optimizer, *_: object) -> None:
    for group in optimizer.param_groups if _replaced else ():
        for parameter in group["params"]:
            # One that gets gradients still serves another model.
            if parameter in _replaced and parameter.requires_grad and parameter.grad is None:
                raise RuntimeError(
                    f"the optimizer holds the {_replaced[parameter]} that parallelize, replicate or DataParallel has "
                    "replaced: make the optimizer after splitting or sharding the model"
                )
