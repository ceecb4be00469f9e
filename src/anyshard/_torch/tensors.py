"""Tensors and their subclasses, and the modes and transforms that intercept their ops."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from anyshard._torch.compiler import never_compiled

DispatchMode: Any = TorchDispatchMode
TensorBase: Any = torch._C.TensorBase
make_wrapper = Tensor._make_wrapper_subclass
no_torch_function = torch._C._disabled_torch_function_impl
alias_as = Tensor._make_subclass  # a detached alias, as an object of a subclass
swap_implementations = torch._C._swap_tensor_impl
increment_versions = torch._C._increment_version
without_function_modes = torch._C.DisableTorchFunction
without_torch_function = torch._C.DisableTorchFunctionSubclass
without_dispatch_modes = _disable_current_modes
are_transforms_active = torch._C._are_functorch_transforms_active
_count_dispatch_modes, _any_requires_grad = torch._C._len_torch_dispatch_stack, torch._C._any_requires_grad
_aten = torch.library.Library("aten", "IMPL")


def is_intercepted() -> bool:
    """Whether a compiler, a tracer, a transform or a dispatch mode must see each op."""
    return is_being_traced() or _count_dispatch_modes() > 0


def is_observed(*args: object) -> bool:
    """Whether autograd or a dispatch mode must see an op on these arguments."""
    if _count_dispatch_modes() or forward_ad._current_level >= 0:
        return True
    return torch.is_grad_enabled() and _any_requires_grad(*args)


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


def is_view(tensor: Tensor) -> bool:
    return tensor._is_view()


def count_users(tensor: Tensor) -> int:
    """How many hold the tensor: its Python object, its views, and nodes of autograd's graph."""
    return TensorBase._use_count(tensor)


def count_storage_users(tensor: Tensor) -> int:
    """How many hold the tensor's memory: each tensor that lies in it, and the storage's Python object."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata)


def version(tensor: Tensor) -> int:
    """A count of the in-place changes to a tensor."""
    return tensor._version


def make_quantized(codes: Tensor, scale: Any, zero_point: Any, axis: int | None = None) -> Tensor:
    if axis is None:
        return torch._make_per_tensor_quantized_tensor(codes, scale, zero_point)
    zeros = torch.tensor(zero_point) if zero_point else torch.empty(0, dtype=torch.int64)
    return torch._make_per_channel_quantized_tensor(codes, torch.tensor(scale, dtype=torch.float64), zeros, axis)


def wrap_kernel(name: str, device_type: str, wrapper: Callable[..., Any]) -> None:
    """Runs `wrapper(kernel, *args)` for each call of an aten op, from Python or C++, before autograd records it."""
    key = "Autograd" + torch._C._dispatch_key_for_device(device_type)
    kernel = torch.library.get_kernel(f"aten::{name}", key)

    def call(keys: Any, *args: Any, **kwargs: Any) -> Any:
        return wrapper(partial(kernel.call_boxed, keys), *args, **kwargs)

    _aten.impl(name, never_compiled(call), key, with_keyset=True)


def is_being_traced() -> bool:
    """Whether ops are being recorded for a graph, or transformed by `torch.func`."""
    return torch.compiler.is_compiling() or are_transforms_active() or torch._C._is_tracing()


def check_assignments_to_data(check: Callable[[Tensor, Tensor], None]) -> None:
    """Calls `check(x, value)` before `x.data = value` wherever one is a subclass that dispatches its own ops.

    If `x` is plain, the subclass is not asked otherwise. Calls on plain tensors alone never reach this key.
    """
    op = torch.ops.aten._has_compatible_shallow_copy_type.default

    def kernel(x: Tensor, value: Tensor) -> bool:
        check(x, value)
        with without_function_modes():
            return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, x, value)

    _aten.impl(op, kernel, "PythonTLSSnapshot")
