"""Ops that work element by element, and ops that make a tensor like another."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from anyshard import _torch
from anyshard.layout import REDUCTIONS, Shape
from anyshard.tensor.rules.call import Call, Slot, memory_order
from anyshard.tensor.rules.notation import broadcast_labels, broadcast_shape
from anyshard.tensor.rules.registry import FALLBACKS, as_torch_decomposes, decomposed, rule
from anyshard.tensor.rules.sharding import Decomposition, Factory, Labels, Rule, Sharding


@rule("""
    _to_copy fill zero complex polar rsub masked_fill bitwise_left_shift bitwise_right_shift __ilshift__
    __irshift__ _conj_physical hardswish hardswish_backward hardsigmoid_backward hardtanh_backward
    hardshrink_backward softshrink_backward elu_backward leaky_relu_backward softplus_backward mish_backward
    gelu_backward _prelu_kernel _prelu_kernel_backward isin.Tensor_Scalar
    rrelu_with_noise_backward
""")
def pointwise(call: Call, **options: Any) -> Rule:
    """The rule of an op that broadcasts its tensors and works element by element, so that any dim may be sharded."""
    shape = broadcast_shape([operand.shape for operand in call.operands.values()])
    inputs: dict[Slot, Labels] = {slot: broadcast_labels(x.shape, shape) for slot, x in call.operands.items()}
    return Rule(inputs, [range(len(shape))], order=_output_order(call, shape), stand_in_value=1, **options)


def _output_order(call: Call, shape: Shape) -> Shape | None:
    """The memory order that is asked for, or else that of the first operand with the result's shape."""
    memory_format = call.get("memory_format")
    if memory_format in (torch.channels_last, torch.channels_last_3d):
        return (0, *range(2, len(shape)), 1)
    like = next((operand for operand in call.operands.values() if operand.shape == shape), None)
    return None if like is None or memory_format is torch.contiguous_format else like.order


def _is_inexact(call: Call) -> bool:
    """Whether the operands share one float or complex dtype, so that no cast is applied to a partial sum."""
    dtype = call.first.dtype
    return (dtype.is_floating_point or dtype.is_complex) and all(x.dtype is dtype for x in call.operands.values())


@rule("add sub")
def _add(call: Call) -> Rule:
    is_linear = len(call.operands) == 2 and _is_inexact(call) and "alpha" not in call.given
    return pointwise(call, linear=("self", "other") if is_linear else ())


@rule("neg")
def _negate(call: Call) -> Rule:
    return pointwise(call, linear=("self",))


@rule("clone")
def _clone(call: Call) -> Rule:
    return pointwise(call, linear=("self",), commutes_with=REDUCTIONS)


@rule("copy")
def _copy(call: Call) -> Rule:
    return pointwise(call, linear=("self", "src") if _is_inexact(call) else ())


@rule("div")
def _divide(call: Call) -> Rule:
    # No scaling keeps a sum partial: large addends that cancel would overflow, or lose their difference.
    return _divide_with_rounding(call) if call.get("rounding_mode") else pointwise(call)


@rule("floor_divide remainder fmod")
def _divide_with_rounding(call: Call) -> Rule:
    has_floats = any(operand.dtype.is_floating_point for operand in call.operands.values())
    return pointwise(call, may_raise_on=() if has_floats else ("other",))


# The native forward returns a buffer whose shape depends on the device.
rule("log_sigmoid_forward log_sigmoid_backward")(as_torch_decomposes)


@rule("empty_like zeros_like ones_like full_like")
def _like(call: Call) -> Factory:
    return Factory(call.first.shape, order=_output_order(call, call.first.shape))


@rule("new_empty new_zeros new_ones new_full new_empty_strided")
def _new(call: Call) -> Factory:
    size = tuple(call["size"])
    order = memory_order(size, tuple(call["stride"])) if call.get("stride") else None
    if size != call.first.shape:
        return Factory(size, order=order)
    return Factory(size, order=order, arguments=lambda shards: {"size": shards.shape("self")})


@decomposed("equal")
def _equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@decomposed("allclose")
def _allclose(a: Tensor, b: Tensor, rtol: float, atol: float, equal_nan: bool) -> bool:
    return bool(torch.isclose(a, b, rtol, atol, equal_nan).all())


@decomposed("is_same_size")
def _is_same_size(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape


@rule("_local_scalar_dense _linalg_check_errors _assert_async")
def _needs_values(call: Call) -> Sharding:
    return Sharding()


def _foreach(call: Call) -> Sharding | Decomposition | None:
    """Runs an op on lists one entry at a time, as each entry has a layout of its own."""
    if call.name in _FOREACH_REDUCTIONS:
        return Decomposition(lambda xs, *rest: [_FOREACH_REDUCTIONS[call.name](x, *rest) for x in xs])
    if len(call["self"]) == 1:
        return None if call.name == "_foreach_mm" else pointwise(call)
    op = call.op
    has_scalars_tensor = "scalars" in call.signature.tensors

    def one_by_one(*args: Any, **kwargs: Any) -> list[Tensor] | None:
        lists = [arg for arg in args if isinstance(arg, (list, tuple)) and arg]
        if len({len(each) for each in lists}) > 1:
            raise RuntimeError(f"{op} needs lists of one length, not {[len(each) for each in lists]}")
        if has_scalars_tensor:
            args = (*args[:-1], args[-1].tolist())
        target = op.overloadpacket if has_scalars_tensor else op  # a list of scalars needs another overload
        results = []
        for i in range(len(lists[0])):
            entry_args = [arg[i : i + 1] if isinstance(arg, (list, tuple)) else arg for arg in args]
            results.append(target(*entry_args, **kwargs))
        if results[0] is None:  # the op works in place
            return None
        return [result[0] for result in results]

    return Decomposition(one_by_one)


_FOREACH_REDUCTIONS: dict[str, Callable[..., Tensor]] = {
    "_foreach_norm": lambda x, power, dtype: torch.linalg.vector_norm(x, power, dtype=dtype),
    "_foreach_powsum": lambda x, power, dtype: x.to(x.dtype if dtype is None else dtype).abs().pow(power).sum(),
    "_foreach_max": torch.max,
}

rule("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_")(_foreach)
FALLBACKS.append((lambda op: _torch.signature(op).name.startswith("aten::_foreach_"), _foreach))
FALLBACKS.append((lambda op: torch.Tag.pointwise in op.tags, pointwise))
