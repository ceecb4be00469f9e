"""Where torch hands over the ops of a sharded tensor. This is the hot path."""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.comm import on_behalf_of
from anyshard.rules import is_elementwise
from anyshard.tensor import planning
from anyshard.tensor.memory import Memory
from anyshard.tensor.mixing import refuse_plain
from anyshard.tensor.overrides import OVERRIDES
from anyshard.tensor.running import OpPlan
from anyshard.tensor.subclass import ShardedTensor

_cache = planning.cache
_is_elementwise = functools.cache(is_elementwise)
_without_torch_function = _torch.without_torch_function


def _torch_function(cls: type, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
    """Refuses the user's plain tensors. Below this point they are torch's own, and the same on every rank."""
    with _without_torch_function():
        if func in OVERRIDES:
            return OVERRIDES[func](*args, **kwargs or {})
        if not kwargs:
            for arg in args:
                if type(arg) is not ShardedTensor and isinstance(arg, (Tensor, list, tuple)):
                    refuse_plain(func, args, {})
                    break
            return func(*args)
        refuse_plain(func, args, kwargs)
        result = func(*args, **kwargs)
        if kwargs.get("requires_grad") and isinstance(result, ShardedTensor):
            result.requires_grad_()
        return result


def _scan(values: Iterable[Any], key: list[Any], found: list[ShardedTensor], by_kind: bool) -> list[Any]:
    """The values with local tensors for sharded ones. Adds to `key` all that a plan may depend on."""
    unwrapped = []
    for value in values:
        kind = type(value)
        if kind is ShardedTensor:
            key.append(value._spec)
            found.append(value)
            value = value._local
        elif kind is float or kind is int:
            # An optimizer's step size is new on every step, and makes no difference to the plan.
            key.append(kind if by_kind else (kind, value))
        elif kind is list or kind is tuple:
            key.append((list, len(value)))
            value = _scan(value, key, found, by_kind)
        elif isinstance(value, Tensor):
            key.append((value.shape, value.stride(), value.dtype))
        else:
            key.append(kind if kind is torch.Generator else (kind, value))
        unwrapped.append(value)
    return unwrapped


def _torch_dispatch(cls: type, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    key: list[Any] = [id(op)]
    found: list[ShardedTensor] = []
    by_kind = _is_elementwise(op)
    local_args = _scan(args, key, found, by_kind)
    if kwargs:
        key += kwargs
        local_kwargs = dict(zip(kwargs, _scan(kwargs.values(), key, found, by_kind)))
    else:
        kwargs = local_kwargs = {}
    plan = _cache.get(frozen := tuple(key))
    if plan is None:
        if len(_cache) >= planning.CACHE_SIZE:
            _cache.clear()
        with _without_torch_function():
            plan = _cache[frozen] = planning.plan(op, args, kwargs, found[0]._spec.context)
    if type(plan) is OpPlan and plan.is_direct:
        for tensor in found:
            if type(tensor._memory) is not Memory:
                break
        else:
            if plan.is_functional:
                return plan.finish(op(*local_args, **local_kwargs), args, None)
            memory = found[0]._memory
            if plan.writes_only_first and args[0] is found[0] and not any(x._memory is memory for x in found[1:]):
                result = op(*local_args, **local_kwargs)
                memory.writes += bool(plan.call.written)
                return plan.finish(result, args, memory)
    with _without_torch_function(), on_behalf_of(op):
        return plan(*args, **kwargs)


ShardedTensor.__torch_function__ = classmethod(_torch_function)
ShardedTensor.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]
