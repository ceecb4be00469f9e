"""Runs common elementwise functions straight on the local tensors, where autograd and torch's dispatcher have no part.

That saves most of an op's overhead, which counts in an optimizer's step. Each function returns `NotImplemented` if the
call must take the usual way.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.tensor.memory import Memory
from anyshard.tensor.subclass import ShardedTensor, wrap
from anyshard.tensor.tensor_spec import Spec, spec_of

Shortcut = Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]

# On floats, no value makes these raise, and their options are numbers.
_NAMES = """
    add sub mul div neg abs sqrt rsqrt reciprocal exp pow lerp addcmul addcdiv clamp_min clamp_max maximum minimum
    sign zero
""".split()  # noqa: SIM905
_FUSED = ("_fused_adam_", "_fused_adamw_", "_fused_sgd_", "_fused_adagrad_")
_NUMBERS = (float, int)


def _on_tensors(writes: bool, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if not args or type(first := args[0]) is not ShardedTensor or _torch.is_observed(*args):
        return NotImplemented
    spec, memory = first._spec, first._memory
    if not spec.elements or type(memory) is not Memory:
        return NotImplemented
    local_args = [first._local]
    for arg in args[1:]:
        if type(arg) is ShardedTensor:
            is_alike = arg._spec is spec or arg._spec.elements == spec.elements
            if not is_alike or type(arg._memory) is not Memory or (writes and arg._memory is memory):
                return NotImplemented
            if not arg._spec.is_of_model:
                spec = arg._spec
            local_args.append(arg._local)
        elif type(arg) in _NUMBERS:
            local_args.append(arg)
        else:
            return NotImplemented
    for value in kwargs.values():
        if type(value) not in _NUMBERS:
            return NotImplemented
    result = func(*local_args, **kwargs)
    if not writes:
        return _wrap_like(result, spec)
    memory.writes += 1
    _torch.increment_versions((first,))
    return first


def _on_lists(writes: bool, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Gives a foreach or a fused kernel all of the local tensors at once."""
    if not args or type(args[0]) not in (list, tuple) or set(map(type, args[0])) != {ShardedTensor}:
        return NotImplemented
    specs = [x._spec for x in args[0]]
    elements = [spec.elements for spec in specs]
    if not all(elements) or not all(map(_is_constant, kwargs.values())):
        return NotImplemented
    local_args, sharded = [], []
    for arg in args:
        if type(arg) in (list, tuple) and set(map(type, arg)) == {ShardedTensor}:
            if [x._spec.elements for x in arg] != elements:
                return NotImplemented
            sharded += arg
            arg = [x._local for x in arg]
        elif not (all(map(_is_constant, arg)) if type(arg) in (list, tuple) else _is_constant(arg)):
            return NotImplemented
        local_args.append(arg)
    memories = [x._memory for x in sharded]
    may_overlap = (
        writes
        and len(set(memories)) < len(memories)
        and not set(memories[: len(specs)]).isdisjoint(memories[len(specs) :])
    )
    if may_overlap or set(map(type, memories)) != {Memory} or _torch.is_observed(*sharded):
        return NotImplemented
    if not writes and len({x._spec.is_of_model for x in sharded}) > 1:
        return NotImplemented
    results = func(*local_args, **kwargs)
    if not writes:
        return tuple(map(_wrap_like, results, specs))
    written = sharded if func.__name__ in _FUSED else args[0]
    for x in written:
        x._memory.writes += 1
    _torch.increment_versions(written)
    return None if results is None else args[0]


def _is_constant(value: object) -> bool:
    """Whether it is the same for all elements, and has no gradient."""
    if type(value) is Tensor:
        return not value.ndim and not value.requires_grad
    return value is None or type(value) in (*_NUMBERS, bool)


def _wrap_like(local: Tensor, spec: Spec) -> Tensor:
    if local.dtype is not spec.dtype:  # under autocast
        spec = spec_of(spec.context, spec.shape, local.dtype, spec.layout, is_of_model=spec.is_of_model)
    return wrap(local, spec)


def _all_shortcuts() -> dict[object, Shortcut]:
    found: dict[object, Shortcut] = {getattr(torch, name): partial(_on_lists, True) for name in _FUSED}
    for name in _NAMES:
        for owner, prefix, run in (
            (Tensor, "", _on_tensors),
            (torch, "", _on_tensors),
            (torch, "_foreach_", _on_lists),
        ):
            for suffix in ("", "_"):
                if func := getattr(owner, prefix + name + suffix, None):
                    found[func] = partial(run, bool(suffix))
    return found


SHORTCUTS = _all_shortcuts()
