"""The compiler. Importing it takes seconds, so only the functions that run while it traces do."""

import sys
import traceback
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

Kept = TypeVar("Kept")
TRACED_TYPES = frozenset([FakeTensor, FunctionalTensor])


def is_traced(tensor: Tensor) -> bool:
    """Whether this is a compiler's stand-in for a plain tensor, which has no values."""
    return type(tensor) in TRACED_TYPES


def value_needed_error() -> type[Exception]:
    """What the compiler raises where code branches on a tensor's value."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode


def run_while_compiling(function: Kept) -> Kept:
    """As `torch.compiler.assume_constant_result`, which would take seconds to import the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def never_compiled(function: Kept) -> Kept:
    """Keeps the compiler out of a function, and of all that it calls, when it runs between two graphs.

    `torch.compiler.disable` would import the compiler, and cost time on every call.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))  # type: ignore[attr-defined]
    return function


def between_graphs(function: Kept, recursive: bool = True) -> Kept:
    """The function to call where the compiler may be tracing, and is to end its graph before the call.

    Unless `recursive`, it may still compile what the function calls.
    """
    return torch.compiler.disable(function, recursive) if torch.compiler.is_dynamo_compiling() else function


def tracing_pass() -> object | None:
    """An object that stands for the compiler's running pass over a whole graph, if there is one."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)


def graph_being_recorded() -> object | None:
    """An object that stands for the graph to which the compiler is adding ops, if there is one."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)


class GraphArguments:
    """The tensors of one type with which `torch.compile` was called for the graph that it is tracing."""

    def __init__(self, kind: type[Tensor]) -> None:
        from torch._dynamo import symbolic_convert

        translator = getattr(symbolic_convert.tls, "current_tx", None)  # other tracers have none
        nodes = translator.output.root_tracer.graph.find_nodes(op="placeholder") if translator else []
        arguments = [node.meta["grapharg"] for node in nodes if type(node.meta["grapharg"].example) is kind]
        self.tensors: list[Any] = [each.example for each in arguments]
        self._sources: list[Any] = [each.source for each in arguments]

    def add_guard(self, accepts: Callable[..., bool], purpose: str) -> None:
        """Before each run of the graph, `accepts` gets that call's tensors. If it says no, torch compiles anew.

        torch's own protocol shows a subclass only one argument at a time.
        """
        from torch._dynamo.guards import _get_closure_vars, install_guard

        call = f"accepts({', '.join(source.name for source in self._sources)})"

        def build(builder: Any, guard: object) -> None:
            names = {**_get_closure_vars(), "accepts": accepts}
            builder.add_python_lambda_leaf_guard_to_root([call], [purpose], names)

        install_guard(self._sources[0].make_guard(build))


def is_tracing_a_checkpoint() -> bool:
    """Whether the compiler means to repeat, in the backward pass, the ops that it is recording."""
    # Only the call stack tells: the checkpoint's dispatch mode is off torch's stack of modes while it handles an op.
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_qualname.startswith("_CachingTorchDispatchMode.") for frame, _ in frames)


def real_object(value: Kept) -> Kept:
    """What a compiler's stand-in for an object such as a mesh stands for."""
    return getattr(value, "real_obj", value)


def mark_as_effectful(library: torch.library.Library, op: str) -> None:
    """Forbids the compiler to drop or repeat the calls of an op."""
    from torch._library.effects import EffectType

    library._register_effectful_op(op, EffectType.ORDERED)
