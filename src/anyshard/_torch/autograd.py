"""Autograd's functions, and its running backward pass."""

import inspect
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import checkpoint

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


def may_be_under_a_checkpoint() -> bool:
    """Whether activation checkpointing, of either kind, may run the current code again."""
    hooks = saved_tensor_hooks()
    if hooks is not None and getattr(hooks[0], "__module__", None) == checkpoint.__name__:
        return True
    # Within a Function's `forward`, unlike under `no_grad`, forward-mode gradients are off too.
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


class EngineCall(NamedTuple):
    """A call of `backward` as autograd's engine gets it, with a gradient for each root."""

    roots: Sequence[Any]  # tensors or gradient edges
    gradients: Sequence[Any]
    retain_graph: bool = False
    create_graph: bool = False
    inputs: Sequence[Any] = ()

    def run(self) -> None:
        roots, gradients, retain_graph, create_graph, inputs = self
        torch.autograd.graph._engine_run_backward(
            tuple(roots), tuple(gradients), retain_graph, create_graph, tuple(inputs), True, True
        )


def intercept_backward(run: Callable[[EngineCall], None]) -> None:
    """From now on `run` stands for the engine in every form of `backward`. `autograd.grad` is left as it is."""
    engine = torch.autograd._engine_run_backward

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        return run(EngineCall(*args)) if kwargs.get("accumulate_grad") else engine(*args, **kwargs)

    torch.autograd._engine_run_backward = run_backward


def output_shape(node: Any, index: int = 0) -> tuple[int, ...]:
    """The shape of an output of the op that a node of the graph stands for."""
    return tuple(node._input_metadata[index].shape)


def count_outputs(node: Any) -> int:
    """Those of that op which have gradients."""
    return len(node._input_metadata)


def zeros_for_output(node: Any) -> Tensor:
    """A gradient of zeros for that op's first output, which takes no memory."""
    output = node._input_metadata[0]
    return torch.zeros((), dtype=output.dtype, device=output.device).expand(output.shape)


def sequence_number(node: Any) -> int:
    """It is higher for a later op of the same thread, and highest for a leaf."""
    return node._sequence_nr()


def reduced_dims(node: Any) -> list[int]:
    """Those of a mean or a sum over some dims."""
    ndim = len(node._saved_self_sym_sizes)
    return [(dim - (dim >> 63 << 64)) % max(ndim, 1) for dim in node._saved_dim or range(ndim)]  # they come unsigned


def saved_argument(node: Any, name: str) -> Any:
    """An argument that the node's op has saved for its backward pass."""
    return getattr(node, f"_saved_{name}")
