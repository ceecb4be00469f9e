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
from anyshard.tensor.overrides import OVERRIDES
from anyshard.tensor.running import Plan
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
                    _refuse_plain(func, args, {})
                    break
            return func(*args)
        _refuse_plain(func, args, kwargs)
        result = func(*args, **kwargs)
        if kwargs.get("requires_grad") and isinstance(result, ShardedTensor):
            result.requires_grad_()
        return result


def _tensors(values: Iterable[Any]) -> Iterable[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)


# These read no more than a plain tensor's shape and dtype, or keep the entries of their lists apart.
_TAKE_PLAIN = {
    "type_as", "to", "expand_as", "view_as", "reshape_as", "is_same_size", "result_type", "grad", "__deepcopy__",
    "_has_compatible_shallow_copy_type",
}  # fmt: skip


def _refuse_plain(func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> None:
    name = getattr(func, "__name__", "")
    if name in _TAKE_PLAIN:
        return
    values = [*args, *kwargs.values()]
    if name.startswith(("_foreach_", "_fused_")):
        lists = [value for value in values if isinstance(value, (list, tuple)) and value]
        loose = [value for value in values if isinstance(value, Tensor) and value.ndim == 0]
        groups = [[*entries, *loose] for entries in zip(*lists)]
    else:
        groups = [values]
    for group in groups:
        tensors = list(_tensors(group))
        sharded = [x for x in tensors if isinstance(x, ShardedTensor)]
        plain = [x for x in tensors if not isinstance(x, ShardedTensor) and x.ndim]
        # A sharded scalar may update a plain tensor, as gradient clipping does to a model's plain parameters.
        updates = plain and plain[0] is tensors[0] and name.endswith("_") and not name.endswith("__")
        is_tracked = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
        if plain and sharded and not (updates and not is_tracked and all(x.ndim == 0 for x in sharded)):
            # Not a TypeError, which operators turn into NotImplemented: `==` would then return False.
            raise RuntimeError(
                f"{name} got a plain tensor of shape {tuple(plain[0].shape)} beside a ShardedTensor, and cannot "
                "tell if it is the whole or this rank's part. Wrap a whole with anyshard.distribute(tensor, mesh, "
                "[Replicate()]) and a part with ShardedTensor.from_local, or leave with .full_tensor()."
            )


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
            plan = _cache[frozen] = planning.plan(op, args, kwargs, found[0]._spec.ranks)
    if type(plan) is Plan and plan.is_direct:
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
