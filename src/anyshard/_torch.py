"""torch's private interface, so that a new torch release has one file to check."""

import functools
import inspect
import sys
import traceback
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

Kept = TypeVar("Kept")
Op = torch._ops.OpOverload
without_function_modes = torch._C.DisableTorchFunction
without_torch_function = torch._C.DisableTorchFunctionSubclass
make_wrapper = Tensor._make_wrapper_subclass
swap_implementations = torch._C._swap_tensor_impl
unscale_gradients = torch._amp_foreach_non_finite_check_and_unscale_
TensorBase: Any = torch._C.TensorBase
TRACED_TYPES = frozenset([FakeTensor, FunctionalTensor])
adam_module: Any = sys.modules[torch.optim.Adam.__module__]
increment_versions = torch._C._increment_version
are_transforms_active = torch._C._are_functorch_transforms_active
without_dispatch_modes = _disable_current_modes
_count_dispatch_modes, _any_requires_grad = torch._C._len_torch_dispatch_stack, torch._C._any_requires_grad


def is_intercepted() -> bool:
    """Whether a compiler, a tracer, a transform or a dispatch mode must see each op."""
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def is_observed(*args: object) -> bool:
    """Whether autograd or a dispatch mode must see an op on these arguments."""
    if _count_dispatch_modes() or forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and _any_requires_grad(*args)


def is_traced(tensor: Tensor) -> bool:
    """Whether this is a compiler's stand-in for a plain tensor, which has no values."""
    return type(tensor) in TRACED_TYPES


def value_needed_error() -> type[Exception]:
    """What the compiler raises where code branches on a tensor's value."""
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    return GuardOnDataDependentSymNode


def outside_transforms() -> AbstractContextManager[Any]:
    """Inside, `torch.func` wraps no new tensor, so that their memory can be read."""
    if not are_transforms_active():
        return nullcontext()
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    return temporarily_clear_interpreter_stack()


def unwrapped(tensor: Tensor) -> Tensor:
    """The tensor within the wrappers of `torch.func.grad`."""
    while torch._C._functorch.is_gradtrackingtensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def with_known_signature(function: Kept) -> Kept:
    """For an `autograd.Function` that has `setup_context`, whose signature torch would work out for every call."""
    forward = function.forward  # type: ignore[attr-defined]
    forward.__signature__ = inspect.signature(forward)
    return function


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


def tracing_pass() -> object | None:
    """An object that stands for the compiler's running pass over a whole graph, if there is one."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FUNCTIONAL)


def graph_being_recorded() -> object | None:
    """An object that stands for the graph to which the compiler is adding ops, if there is one."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)


def is_tracing_a_checkpoint() -> bool:
    """Whether the compiler means to repeat, in the backward pass, the ops that it is recording."""
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_code.co_qualname.startswith("_CachingTorchDispatchMode.") for frame, _ in frames)


def real_object(value: Kept) -> Kept:
    """What a compiler's stand-in for an object such as a mesh stands for."""
    return getattr(value, "real_obj", value)


def mark_as_effectful(library: torch.library.Library, op: str) -> None:
    """Forbids the compiler to drop or repeat the calls of an op."""
    from torch._library.effects import EffectType

    library._register_effectful_op(op, EffectType.ORDERED)


class HiddenFromModuleTo:
    """Describes a subclass's `__tensor_unflatten__`, which the compiler needs.

    If `Module.to` saw it, it would swap each parameter for a new one. That drops its hooks and attributes, and raises
    while a graph holds it.
    """

    def __init__(self, function: Callable[..., Tensor]) -> None:
        self._function = function

    def __get__(self, tensor: object, owner: type) -> Callable[..., Tensor]:
        caller: Any = sys._getframe(1)
        for _ in range(3):  # torch asks through a helper or two
            if caller.f_code is nn.Module._apply.__code__:
                raise AttributeError("__tensor_unflatten__")
            caller = caller.f_back or caller
        return self._function


def is_in_masked_variance() -> bool:
    """Whether the running torch function was called by `torch.masked.var`, which makes a plain tensor of counts."""
    frame: Any = sys._getframe(1)
    while frame.f_globals["__name__"].startswith("anyshard."):
        frame = frame.f_back
    return frame.f_code is torch.masked._ops._std_var.__code__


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


def allow_foreach(kind: type[Tensor]) -> None:
    """Lets optimizers and gradient clipping give this subclass to their foreach and fused kernels."""
    from torch.optim import optimizer
    from torch.utils import _foreach_utils

    optimizer._foreach_supported_types.append(kind)
    _foreach_utils._foreach_supported_types.append(kind)


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """Where the hooks that run around a module's forward are kept, those of all modules included."""
    everywhere = torch.nn.modules.module
    return [
        module._forward_pre_hooks,
        module._forward_hooks,
        everywhere._global_forward_pre_hooks,
        everywhere._global_forward_hooks,
    ]


def hooks_around(module: nn.Module) -> list[Any]:
    """The hooks that see a module's inputs, outputs or their gradients."""
    tables = [*hook_tables(module), module._backward_pre_hooks, module._backward_hooks]
    return [hook for table in tables for hook in table.values()]


def own_hooks(module: nn.Module) -> list[Any]:
    """The same, without the hooks of all modules."""
    tables = [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]
    return [hook for table in tables for hook in table.values()]


def member_tables(module: nn.Module) -> list[dict[str, Any]]:
    """Where a module's submodules, parameters and buffers are kept."""
    return [module._modules, module._parameters, module._buffers]


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """Where `module.weight` looks for a parameter by its name. `parameters()` reads its items instead."""
    return module._parameters


def set_parameter_table(module: nn.Module, table: dict[str, Any]) -> None:
    module._parameters = table


def own_tensors(module: nn.Module) -> list[tuple[str, Any]]:
    """A module's own parameters and buffers, which may be None. `named_parameters` takes ten times as long."""
    return [*module._parameters.items(), *module._buffers.items()]


def state_metadata(state_dict: object) -> Any:
    """What a module's state dict records of each submodule, such as its version. Other mappings have None."""
    return getattr(state_dict, "_metadata", None)


def set_state_metadata(state_dict: Any, metadata: object) -> None:
    state_dict._metadata = metadata


def set_timeout(group: torch.distributed.ProcessGroup, timeout: timedelta) -> None:
    c10d = torch.distributed.distributed_c10d
    (getattr(c10d, "set_timeout", None) or c10d._set_pg_timeout)(timeout, group)  # older releases lack the first


def gloo_group(store: torch.distributed.Store, rank: int, size: int, timeout: timedelta) -> Any:
    """A process group that only its members make. Every rank of the job would have to call `new_group`."""
    distributed = torch.distributed
    group, gloo = distributed.ProcessGroup(store, rank, size), distributed.ProcessGroup.BackendType.GLOO
    group._set_default_backend(gloo)
    group._register_backend(torch.device("cpu"), gloo, distributed.ProcessGroupGloo(store, rank, size, timeout))
    return group


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def count_users(tensor: Tensor) -> int:
    """How many hold the tensor: its Python object, its views, and nodes of autograd's graph."""
    return TensorBase._use_count(tensor)


def has_hooks(module: nn.Module, own_forward: object = None) -> bool:
    """Whether the module has hooks. A `forward` that others have set on the module, as accelerate does, is one."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_hooks or module._backward_pre_hooks
    return bool(hooks) or vars(module).get("forward") is not own_forward


def has_own_forward(module: nn.Module) -> bool:
    """Whether others have set a `forward` on the module, which a new one would replace."""
    return "forward" in vars(module)


def has_gradient_hooks(module: nn.Module) -> bool:
    """Whether one of the module's own parameters has hooks, which a new parameter in its place would lack."""
    return any(map(has_own_gradient_hooks, module.parameters(recurse=False)))


def has_own_gradient_hooks(tensor: Tensor) -> bool:
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def has_loading_hooks(module: nn.Module) -> bool:
    """Whether hooks, or code of the module's class that is not torch's, see a state dict before it is loaded."""
    has_own_code = not type(module)._load_from_state_dict.__module__.startswith("torch.")
    return has_own_code or bool(module._load_state_dict_pre_hooks)


def version(tensor: Tensor) -> int:
    """A count of the in-place changes to a tensor."""
    return tensor._version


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


def names_that_ddp_ignores(module: nn.Module) -> list[str]:
    return getattr(module, "_ddp_params_and_buffers_to_ignore", [])


def running_ddp() -> Any:
    """The DistributedDataParallel whose forward pass is running, or None."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def make_quantized(codes: Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(codes, scale, zero_point)
    zeros = torch.tensor(zero_point) if zero_point else torch.empty(0, dtype=torch.int64)
    return torch._make_per_channel_quantized_tensor(codes, torch.tensor(scale, dtype=torch.float64), zeros, axis)
