"""Receives the ops of a sharded tensor from torch, and runs their cached plans.

This is the hot path, so some steps that could be functions are written inline.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.distributed import on_behalf_of
from anyshard.tensor import planning
from anyshard.tensor.aliasing import CopiedView
from anyshard.tensor.compiling import refusing_to_read_values
from anyshard.tensor.memory import Memory
from anyshard.tensor.mixing import call_with_plain
from anyshard.tensor.overrides import OVERRIDES
from anyshard.tensor.rules import Arguments, is_elementwise
from anyshard.tensor.running import OpPlan
from anyshard.tensor.shortcuts import SHORTCUTS
from anyshard.tensor.subclass import ShardedTensor
from anyshard.tensor.tensor_spec import fixed

_COPY = torch.ops.aten.copy_.default
_cache = planning.cache
_is_elementwise = functools.cache(is_elementwise)
_without_torch_function = _torch.without_torch_function


@_torch.never_compiled
def _torch_function(
    cls: type,
    func: Callable[..., Any],
    types: Sequence[type],
    args: tuple[Any, ...] = (),
    kwargs: Arguments | None = None,
) -> Any:
    """Deals with the user's plain tensors. Below this point they are torch's own, and the same on every rank."""
    with _without_torch_function():
        if shortcut := SHORTCUTS.get(func):
            result = shortcut(func, args, kwargs or {})
            if result is not NotImplemented:
                return result
        elif func in OVERRIDES:
            return OVERRIDES[func](*args, **kwargs or {})
        if not kwargs:
            for arg in args:
                if type(arg) is not ShardedTensor and isinstance(arg, (Tensor, list, tuple)):
                    return call_with_plain(func, args, {})
            return func(*args)
        result = call_with_plain(func, args, kwargs)
        if kwargs.get("requires_grad") and isinstance(result, ShardedTensor):
            result.requires_grad_()
        return result


def _unwrap_arguments(
    values: Iterable[Any], key: list[object], sharded: list[ShardedTensor], ignores_numbers: bool
) -> list[Any]:
    """Returns the values, with each sharded tensor replaced by its local one.

    Appends those tensors to `sharded`, and all that a plan may depend on to the cache key `key`.
    """
    unwrapped = []
    for value in values:
        kind = type(value)
        if kind is ShardedTensor:
            key.append(value._spec)
            sharded.append(value)
            value = value._local
        elif kind is float or kind is int:
            # An optimizer's step size is new on every step, and makes no difference to the plan.
            key.append(kind if ignores_numbers else (kind, value))
        elif kind is list or kind is tuple:
            key.append((list, len(value)))
            value = _unwrap_arguments(value, key, sharded, ignores_numbers)
        elif isinstance(value, Tensor):
            key.append((fixed(value.shape), fixed(value.stride()), value.dtype))
        elif kind is torch.SymInt or kind is torch.SymFloat:
            number = int if kind is torch.SymInt else float
            key.append(number if ignores_numbers else (number, number(value)))
        else:
            key.append(kind if kind is torch.Generator else (kind, value))
        unwrapped.append(value)
    return unwrapped


def _with_fixed_numbers(values: Iterable[Any]) -> Any:
    """Replaces a compiler's symbolic numbers by their present values."""
    converters: dict[type, Callable[[Any], Any]] = {
        torch.SymInt: int, torch.SymFloat: float, list: _with_fixed_numbers, tuple: _with_fixed_numbers
    }  # fmt: skip
    return [converters[type(value)](value) if type(value) in converters else value for value in values]


@_torch.never_compiled
def _torch_dispatch(
    cls: type, op: _torch.Op, types: Sequence[type], args: tuple[Any, ...] = (), kwargs: Arguments | None = None
) -> Any:
    key: list[object] = [id(op)]
    sharded: list[ShardedTensor] = []
    ignores_numbers = _is_elementwise(op)
    local_args = _unwrap_arguments(args, key, sharded, ignores_numbers)
    if kwargs:
        key += kwargs
        local_kwargs = dict(zip(kwargs, _unwrap_arguments(kwargs.values(), key, sharded, ignores_numbers)))
    else:
        kwargs = local_kwargs = {}
    is_traced = type(sharded[0]._local) in _torch.TRACED_TYPES
    if is_traced and not ignores_numbers:
        args, kwargs = _with_fixed_numbers(args), dict(zip(kwargs, _with_fixed_numbers(kwargs.values())))
    frozen_key = tuple(key)
    plan = _cache.get(frozen_key)
    if plan is None:
        if len(_cache) >= planning.CACHE_SIZE:
            _cache.clear()
        with _without_torch_function(), _torch.without_dispatch_modes():
            plan = planning.plan(op, args, kwargs, sharded[0]._spec.context)
        _cache[frozen_key] = plan
    if is_traced:
        with _without_torch_function(), refusing_to_read_values(op):
            return plan(*args, **kwargs)
    # Call the op on the local tensors, unless one is a mirror or may overlap the tensor that is written.
    if type(plan) is OpPlan and plan.is_direct:
        for tensor in sharded:
            if type(tensor._memory) is not Memory:
                break
        else:
            if plan.is_functional:
                return plan.finish(op(*local_args, **local_kwargs), args, None)
            memory = sharded[0]._memory
            is_simple = plan.writes_only_first and args[0] is sharded[0] and not memory.has_hidden_views
            if is_simple and not any(x._memory is memory for x in sharded[1:]):
                result = op(*local_args, **local_kwargs)
                if plan.call.written:
                    memory.writes += 1
                return plan.finish(result, args, memory)
    if op is _COPY and isinstance(source := sharded[-1]._memory, CopiedView) and sharded[0]._spec == sharded[-1]._spec:
        source.copied_back(sharded[0]._memory)
    with _without_torch_function(), on_behalf_of(op):
        return plan(*args, **kwargs)


ShardedTensor.__torch_function__ = classmethod(_torch_function)
ShardedTensor.__torch_dispatch__ = classmethod(_torch_dispatch)  # type: ignore[assignment]
