"""Registers, for each op, the function that gives the sharding of a call."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from anyshard import _torch
from anyshard.layout import REDUCTIONS
from anyshard.tensor.rules.call import Call
from anyshard.tensor.rules.notation import fits, parse, rule_from
from anyshard.tensor.rules.sharding import Decomposition, Sharding

# Returns None if it has no rule for these arguments. The call is then treated as that of an op with no rule at all:
# every rank gathers the tensors and runs torch's kernel, which also reports arguments that are invalid.
ShardingFunction = Callable[[Call], Sharding | Decomposition | None]
AnyShardingFunction = TypeVar("AnyShardingFunction", bound=ShardingFunction)

# By "aten::max.dim", or by "aten::sum" for all overloads. An entry also serves the op's in-place form.
SHARDING_FUNCTIONS: dict[str, ShardingFunction] = {}
# For ops with no entry above: a test of the op, and the function to use if it passes. They are tried in order.
FALLBACKS: list[tuple[Callable[[_torch.Op], bool], ShardingFunction]] = []
_from_users: dict[_torch.Op, ShardingFunction] = {}


def rule(names: str) -> Callable[[AnyShardingFunction], AnyShardingFunction]:
    """Registers a function from a call to its sharding, for these ATen ops."""

    def register(function: AnyShardingFunction) -> AnyShardingFunction:
        for name in names.split():
            assert f"aten::{name}" not in SHARDING_FUNCTIONS, name
            SHARDING_FUNCTIONS[f"aten::{name}"] = function
        return function

    return register


def text_rule(names: str, text: str, **options: Any) -> None:
    """Registers a rule in the text form of `notation`, for these ATen ops."""
    rule(names)(functools.partial(rule_from, text, **options))


def decomposed(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a definition in terms of other ops."""

    def register(define: Callable[..., Any]) -> Callable[..., Any]:
        rule(names)(lambda call: Decomposition(define))
        return define

    return register


def as_torch_decomposes(call: Call) -> Decomposition:
    """A sharding function that uses torch's own definition of the op in terms of others."""
    return Decomposition(_torch.decomposition(call.op))


def add_user_rule(op: object, text: str, reduce: str | None) -> None:
    """Registers a user's text rule, which takes precedence over any that is built in."""
    op = _torch.as_overload(op)
    if not isinstance(op, _torch.Op):
        raise TypeError(f"expected an op such as torch.ops.mylib.myop.default, not {op!r}")
    if not isinstance(text, str):
        raise TypeError(f'expected a rule such as "... m k, k n -> ... m n", not {text!r}')
    if reduce not in (None, *REDUCTIONS):
        raise ValueError(f"reduce must be None or one of {REDUCTIONS}, not {reduce!r}")
    _check_terms(op, text)
    _from_users[op] = lambda call: rule_from(text, call, reduce=reduce) if fits(text, call) else None
    sharding_function_of.cache_clear()


def _check_terms(op: _torch.Op, text: str) -> None:
    signature, (inputs, outputs) = _torch.signature(op), parse(text)
    if len(inputs) != len(signature.tensors):
        raise ValueError(f"{op} has the tensor arguments {signature.tensors}: {text!r} needs a term for each")
    if not all("Tensor" in kind for kind in signature.returns):
        raise ValueError(f"{op} returns {signature.returns}, and a rule can describe only tensors")
    has_known_count = signature.returns and not any("List" in kind for kind in signature.returns)
    if has_known_count and len(outputs) != len(signature.returns):
        raise ValueError(f"{op} has {len(signature.returns)} output(s): {text!r} needs a term for each")


def entry_of(op: _torch.Op) -> str | None:
    """The most specific key of SHARDING_FUNCTIONS that serves the op, if any does."""
    signature = _torch.signature(op)
    overload = signature.overload or "default"
    for name in (signature.name, signature.name.removesuffix("_")):
        for key in (f"{name}.{overload}", name):
            if key in SHARDING_FUNCTIONS:
                return key
    return None


@functools.cache
def sharding_function_of(op: _torch.Op) -> ShardingFunction | None:
    """The function that gives the sharding of the op's calls, or None if the op has no rule."""
    if op in _from_users:
        return _from_users[op]
    if entry := entry_of(op):
        return SHARDING_FUNCTIONS[entry]
    return next((function for applies, function in FALLBACKS if applies(op)), None)


def has_user_rule(op: _torch.Op) -> bool:
    return op in _from_users


def is_elementwise(op: _torch.Op) -> bool:
    """Whether the op treats its numbers as values, never as dims or sizes."""
    return torch.Tag.pointwise in op.tags or _torch.signature(op).name.startswith(("aten::_foreach", "aten::_fused_"))
