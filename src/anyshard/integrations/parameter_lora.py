"""Patches on peft's LoRA for a parameter, as it uses for stacks of experts and their routers.

peft registers a parametrization for each call, which cannot hold a sharded or a quantized weight.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from peft.tuners.tuners_utils import check_adapters_to_merge
from torch import Tensor, nn

from anyshard.integrations import lora
from anyshard.models.experts import Stack
from anyshard.models.moe_forward import ExpertsForward, LowRankFactors
from anyshard.parallel.data import is_sharded
from anyshard.quant import QuantizedStack, replace_packed_weight
from anyshard.tensor import take

Original = Callable[..., Any]  # what a patch replaces. wrapt gives it that, the instance, and the call's arguments.
_UNMERGED = "_unmerged_stack"


def stand_in_for(experts: nn.Module, stack: Stack) -> nn.Parameter:
    """It has the shape that a quantized stack would have in floats, and takes no memory."""
    shape = (stack.inputs, stack.outputs) if stack.is_transposed else (stack.outputs, stack.inputs)
    zero = torch.zeros((), device=getattr(experts, stack.name).codes.device)
    return nn.Parameter(zero.expand(stack.experts, *shape), requires_grad=False)


def _stack_of(wrapper: Any) -> tuple[ExpertsForward, Stack] | None:
    """If the wrapper is on a stack whose experts our own code runs."""
    forward = vars(wrapper.get_base_layer()).get("forward")
    if not isinstance(forward, ExpertsForward):
        return None
    return next(((forward, stack) for stack in forward.spec.stacks if stack.name == wrapper.parameter_name), None)


def _factors_of(wrapper: Any, stack: Stack, adapter: str) -> LowRankFactors:
    """peft joins the experts' factors into one pair of matrices."""
    down = wrapper.lora_A[adapter].weight.unflatten(0, (stack.experts, -1))
    up = wrapper.lora_B[adapter].weight.unflatten(1, (-1, stack.experts)).permute(2, 0, 1) * wrapper.scaling[adapter]
    if stack.is_transposed == getattr(wrapper.get_base_layer(), "is_transposed", False):
        return LowRankFactors(down, up)
    return LowRankFactors(up.mT, down.mT)  # peft takes Llama 4's inputs for outputs


def get_param(original: Original, wrapper: Any, args: Any, kwargs: Any) -> Tensor:
    found, parameter = _stack_of(wrapper), original()
    if not found or not isinstance(parameter, QuantizedStack):
        return parameter
    _, stack = found
    return stand_in_for(wrapper.get_base_layer(), stack)


def activate_lora(original: Original, wrapper: Any, args: Any, kwargs: Any) -> AbstractContextManager[None]:
    adapters = [name for name in args[0] if name in wrapper.lora_A]
    module, name = wrapper.get_base_layer(), wrapper.parameter_name
    if found := _stack_of(wrapper):
        forward, stack = found
        return _setting(forward.adapters, name, [_factors_of(wrapper, stack, adapter) for adapter in adapters])
    if is_sharded(module):
        return _setting(vars(module), name, sum(map(wrapper.get_delta_weight, adapters), getattr(module, name)))
    return original(*args, **kwargs)


@contextmanager
def _setting(table: dict[str, Any], key: str, value: object) -> Iterator[None]:
    table[key] = value
    try:
        yield
    finally:
        del table[key]


@torch.no_grad()
def merge(original: Original, wrapper: Any, args: Any, kwargs: Any) -> None:
    found, member = _stack_of(wrapper), getattr(wrapper.get_base_layer(), wrapper.parameter_name)
    if not found or not isinstance(member, QuantizedStack):
        return original(*args, **kwargs)
    forward, stack = found
    outputs, inputs = forward.own_features(stack)
    asked = args[1] if len(args) > 1 else kwargs.get("adapter_names")
    if adapters := [name for name in check_adapters_to_merge(wrapper, asked) if name in wrapper.lora_A]:
        factors = [_factors_of(wrapper, stack, adapter) for adapter in adapters]
        deltas = [take(up, 1, outputs).float() @ take(down, 2, inputs).float() for down, up in factors]
        vars(wrapper).setdefault(_UNMERGED, lora.add_to_weight(member, torch.stack(deltas).sum(0)))
        wrapper.merged_adapters += adapters
    return None


def unmerge(original: Original, wrapper: Any, args: Any, kwargs: Any) -> None:
    if _UNMERGED not in vars(wrapper):
        return original()
    replace_packed_weight(getattr(wrapper.get_base_layer(), wrapper.parameter_name), vars(wrapper).pop(_UNMERGED))
    wrapper.merged_adapters.clear()
    return None
