"""Decides how to run a call, from what all ranks know."""

import inspect
import traceback
import warnings
from collections.abc import Callable
from typing import Any

from torch import Tensor

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.tensor import special
from anyshard.tensor.rules import (
    Arguments,
    Call,
    Decomposition,
    Sharding,
    add_user_rule,
    has_user_rule,
    sharding_function_of,
)
from anyshard.tensor.running import OpPlan
from anyshard.tensor.strictness import is_strict
from anyshard.tensor.subclass import ShardedTensor
from anyshard.tensor.tensor_spec import Spec, spec_of_plain

Runner = Callable[..., Any]  # takes the op's arguments, and returns its result

CACHE_SIZE = 4096
cache: dict[tuple[object, ...], OpPlan | Runner] = {}
_warned: set[_torch.Op] = set()


def register_rule(op: Any, rule: str, reduce: str | None = None) -> None:
    """Says how an op from `torch.library` may be sharded, as in `"... m k, k n -> ... m n"`.

    Dims with the same label are sharded alike, and `_` marks a dim that must be whole. A label that an output
    lacks may be sharded if `reduce` ("sum", "prod", "max" or "min") combines the ranks' results.
    """
    add_user_rule(op, rule, reduce)
    cache.clear()


def plan(op: _torch.Op, args: tuple[Any, ...], kwargs: Arguments, context: MeshContext) -> OpPlan | Runner:
    """Decides how to run a call: returns an `OpPlan`, or a function that runs the op in another way."""
    signature = _torch.signature(op)
    given = dict(zip(signature.positional, args)) | kwargs
    # Autograd takes composite ops apart, but under inference_mode they arrive whole.
    if not has_user_rule(op):
        runner = _torch.composite_kernel(op)
        if runner is None:
            runner = special.runner_for(op, given)
        if runner is not None:
            return runner

    def describe(tensor: Tensor) -> Spec:
        spec = tensor._spec if isinstance(tensor, ShardedTensor) else spec_of_plain(context, tensor)
        if spec.context is not context and "foreach" not in signature.name:
            raise ValueError(f"{op} got tensors on different meshes: {context.mesh} and {spec.context.mesh}")
        return spec

    call = Call(op, given, describe)
    sharding_function = sharding_function_of(op)
    sharding = None if sharding_function is None else sharding_function(call)
    if isinstance(sharding, Decomposition):
        return _decomposition_runner(call, sharding.define)
    if sharding is not None:
        return OpPlan(call, sharding, context)
    # With no rule, every rank runs the op on whole tensors.
    whole = OpPlan(call, Sharding(), context)
    if not any(operand.is_sharded(range(operand.ndim)) for operand in call.operands.values()):
        return whole

    def gather(*args: Any, **kwargs: Any) -> Any:
        _warn_of_gathering(op)
        return whole(*args, **kwargs)

    return gather


def _decomposition_runner(call: Call, define: Runner) -> Runner:
    """A function that calls `define` with the op's arguments, the defaults filled in."""
    signature = call.signature
    defaults = [signature.defaults[name] for name in signature.positional]
    keywords = {name: value for name, value in signature.defaults.items() if name not in signature.positional}
    # A definition of the functional op also serves its in-place form.
    is_in_place = signature.written == ("self",) and "self" in call.operands

    def run(*args: Any, **kwargs: Any) -> Any:
        result = define(*args, *defaults[len(args) :], **keywords | kwargs)
        if is_in_place and result is not args[0]:
            return args[0].copy_(result)
        return result

    return run


def _warn_of_gathering(op: _torch.Op) -> None:
    """Warns once for each op, or raises inside `strict()`."""
    if is_strict():
        raise NotImplementedError(f"{op} has no sharding rule for these arguments, and strict() forbids gathering")
    if op not in _warned:
        message = f"{op} has no sharding rule for these arguments, so every rank gathers them whole"
        warnings.warn(message, stacklevel=_level_of_user_code())
        _warned.add(op)


def _level_of_user_code() -> int:
    """The `stacklevel` at which the caller's warning points to the first frame outside torch and anyshard."""
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe())]
    for level, module in enumerate(modules[1:], 1):
        if not module.startswith(("torch.", "anyshard.")):
            return level
    return 1
