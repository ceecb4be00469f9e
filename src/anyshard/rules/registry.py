"""Finds the sharding of a call."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from anyshard import _torch
from anyshard.layout import REDUCTIONS
from anyshard.rules.call import Call
from anyshard.rules.notation import parse, rule_from
from anyshard.rules.sharding import Decomposition, Sharding

Maker = Callable[[Call], Sharding | Decomposition | None]
AnyMaker = TypeVar("AnyMaker", bound=Maker)

# By "aten::max.dim", or by "aten::sum" for all overloads. An entry also serves the op's in-place form.
MAKERS: dict[str, Maker] = {}
# Entries for whole classes of ops, tried in order after MAKERS.
FAMILIES: list[tuple[Callable[[_torch.Op], bool], Maker]] = []
_from_users: dict[_torch.Op, Maker] = {}


def rule(names: str) -> Callable[[AnyMaker], AnyMaker]:
    """Registers a function from a call to its sharding, for these ATen ops."""

    def register(maker: AnyMaker) -> AnyMaker:
        for name in names.split():
            assert f"aten::{name}" not in MAKERS, name
            MAKERS[f"aten::{name}"] = maker
        return maker

    return register


def text_rule(names: str, text: str, **options: Any) -> None:
    rule(names)(functools.partial(rule_from, text, **options))


def decomposed(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Registers a definition in terms of other ops."""

    def register(define: Callable[..., Any]) -> Callable[..., Any]:
        rule(names)(lambda call: Decomposition(define))
        return define

    return register


def as_torch_decomposes(call: Call) -> Decomposition:
    return Decomposition(_torch.decomposition(call.op))


def add_user_rule(op: Any, text: str, reduce: str | None) -> None:
    op = getattr(op, "default", getattr(op, "_opoverload", op))
    if not isinstance(op, _torch.Op):
        raise TypeError(f"expected an op such as torch.ops.mylib.myop.default, not {op!r}")
    signature = _torch.signature(op)
    if reduce not in (None, *REDUCTIONS):
        raise ValueError(f"reduce must be None or one of {REDUCTIONS}, not {reduce!r}")
    if len(parse(text)[0]) != len(signature.tensors):
        raise ValueError(f"{op} has the tensor arguments {signature.tensors}: {text!r} needs a term for each")
    _from_users[op] = functools.partial(rule_from, text, reduce=reduce)
    maker_of.cache_clear()


def entry_of(op: _torch.Op) -> str | None:
    signature = _torch.signature(op)
    names = (signature.name, signature.name.removesuffix("_"))
    keys = [key for name in names for key in (f"{name}.{signature.overload or 'default'}", name)]
    return next((key for key in keys if key in MAKERS), None)


@functools.cache
def maker_of(op: _torch.Op) -> Maker | None:
    if op in _from_users:
        return _from_users[op]
    if entry := entry_of(op):
        return MAKERS[entry]
    return next((maker for applies, maker in FAMILIES if applies(op)), None)


def has_user_rule(op: _torch.Op) -> bool:
    return op in _from_users


def is_elementwise(op: _torch.Op) -> bool:
    """Whether the op treats its numbers as values, never as dims or sizes."""
    return torch.Tag.pointwise in op.tags or _torch.signature(op).name.startswith(("aten::_foreach", "aten::_fused_"))
