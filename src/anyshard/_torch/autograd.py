"""Autograd's functions, and its running backward pass."""

import inspect
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

AnyFunction = TypeVar("AnyFunction", bound=type[torch.autograd.Function])


def with_known_signature(function: AnyFunction) -> AnyFunction:
    """For an `autograd.Function` that has `setup_context`, whose signature torch would work out for every call."""
    forward: Any = function.forward
    forward.__signature__ = inspect.signature(forward)
    return function


def after_backward(callback: Callable[[], Any]) -> None:
    """Calls `callback` once the running backward pass has ended."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def if_backward_raises(callback: Callable[[], None]) -> None:
    """Calls `callback` if the running backward pass raises. Autograd then drops its callbacks without calling them."""

    def on_success() -> None:
        when_dropped.detach()

    when_dropped = weakref.finalize(on_success, callback)
    after_backward(on_success)


def backward_id() -> int:
    """The id of the running backward pass, or -1 outside one."""
    return torch._C._current_graph_task_id()


def backward_needs(node: Any) -> bool:
    """Whether the running backward pass will reach this node of the graph."""
    try:
        return torch._C._will_engine_execute_node(node)
    except RuntimeError:  # its answer for a leaf whose gradient `autograd.grad` returns
        return True


def is_asked_for(accumulator: Any) -> bool:
    """Whether the running backward pass is an `autograd.grad` that returns this leaf's gradient."""
    try:
        torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:
        return True
    return False


def saved_tensor_hooks() -> tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]] | None:
    """The pair of hooks through which autograd is saving tensors, if any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def is_full_backward() -> bool:
    """Whether the running backward pass fills every `.grad`, unlike `autograd.grad`."""
    return torch.autograd._is_checkpoint_valid()


def is_inside_a_node() -> bool:
    """Whether the backward pass whose callback is running was nested in another."""
    return torch._C._current_autograd_node() is not None
