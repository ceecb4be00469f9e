"""Ops: their schemas, and torch's own definitions of them."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

Op = torch._ops.OpOverload


@dataclass(frozen=True)
class Signature:
    """What the rules need to know of an op's schema."""

    name: str  # "aten::add_"
    overload: str  # "Tensor"
    positional: tuple[str, ...]
    defaults: dict[str, Any]  # has every argument, in order
    tensors: tuple[str, ...]  # the arguments that take a tensor, or a list of them
    written: tuple[str, ...]
    outs: tuple[str, ...]
    returns: tuple[str, ...]  # the types, such as "Tensor" or "List[Tensor]"
    returns_view: bool


@functools.cache
def signature(op: Op) -> Signature:
    schema = op._schema
    arguments = schema.arguments
    written = [a.name for a in arguments if a.alias_info is not None and a.alias_info.is_write]
    if "batch_norm" in schema.name and "backward" not in schema.name:  # their schemas do not say so
        written = [a.name for a in arguments if a.name in (*written, "running_mean", "running_var")]
    return Signature(
        name=schema.name,
        overload=schema.overload_name,
        positional=tuple(a.name for a in arguments if not a.kwarg_only),
        defaults={a.name: a.default_value for a in arguments},
        tensors=tuple(a.name for a in arguments if "Tensor" in str(a.type)),
        written=tuple(written),
        outs=tuple(a.name for a in arguments if a.is_out),
        returns=tuple(str(r.type) for r in schema.returns),
        returns_view=any(r.alias_info is not None and not r.alias_info.is_write for r in schema.returns),
    )


@functools.cache
def twin(op: Op, name: str) -> Op | None:
    """The overload of op `name` that takes the same arguments as `op`, outputs aside."""

    def inputs(of: Op) -> list[tuple[str, str]]:
        return [(a.name, str(a.type)) for a in of._schema.arguments if not a.is_out]

    namespace, _, short = name.partition("::")
    packet: Any = getattr(getattr(torch.ops, namespace), short, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return next((o for o in overloads if not signature(o).outs and inputs(o) == inputs(op)), None)


def composite_kernel(op: Op) -> Callable[..., Any] | None:
    """torch's own definition of `op` in terms of other ops, if autograd would use one."""
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    if torch._C._dispatch_has_kernel(op.name()) and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key):
        return functools.partial(op._op_dk, key)
    return None


def decomposition(op: Op) -> Callable[..., Any]:
    """The definition of `op` that torch's compiler uses."""
    return torch._decomp.decomposition_table[op]


def as_overload(op: object) -> object:
    """The default overload of a packet or of a custom op. Anything else is returned as it is."""
    return getattr(op, "default", getattr(op, "_opoverload", op))
