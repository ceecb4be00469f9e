"""Lets one thread build and run a model without changing what the process's other threads see.

torch's default dtype and generator, and Python's warning filters, belong to the whole process.
"""

import threading
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from contextvars import ContextVar
from typing import Any

import torch
import wrapt
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.overrides import TorchFunctionMode

from anyshard import _torch
from anyshard.tensor import tensors_in

_DRAWS = """
    rand randn randint randperm rand_like randn_like randint_like normal multinomial bernoulli poisson
    normal_ uniform_ bernoulli_ random_ exponential_ log_normal_ kaiming_uniform_
""".split()  # noqa: SIM905
_default_dtype = torch.get_default_dtype
_is_building = ContextVar("is_building", default=False)
_one_builder = threading.RLock()  # transformers swaps the functions of torch.nn.init while it builds


class _OwnGenerator(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(0)

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", None) in _DRAWS and kwargs.get("generator") is None:
            kwargs = kwargs | {"generator": self._generator}
        return func(*args, **kwargs)


class _OwnDefaultDtype(TorchFunctionMode):
    """Gives its dtype to the floats that are made from no floats, where no dtype is named."""

    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self._dtype = dtype

    def __torch_function__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        values, name = [*args, *kwargs.values()], getattr(func, "__name__", None)
        has_floats = any(each.is_floating_point() for each in tensors_in(values))
        is_named = name == "float" or kwargs.get("dtype") or any(isinstance(each, torch.dtype) for each in args)
        if has_floats or is_named:
            return func(*args, **kwargs)
        if name in ("empty", "zeros", "ones"):  # which may be large
            return func(*args, **kwargs | {"dtype": self._dtype})
        result = func(*args, **kwargs)
        return result.to(self._dtype) if getattr(result, "dtype", None) is _default_dtype() else result


@contextmanager
def _own_default_dtype(dtype: torch.dtype) -> Iterator[None]:
    asked, thread = torch.get_default_dtype, threading.get_ident()
    if dtype is asked():
        yield
        return
    torch.get_default_dtype = lambda: dtype if threading.get_ident() == thread else asked()  # XGLM's code asks
    try:
        with _OwnDefaultDtype(dtype):
            yield
    finally:
        torch.get_default_dtype = asked


def own_generator() -> AbstractContextManager[object]:
    """Inside, this thread's draws come from a new generator with a fixed seed."""
    return _OwnGenerator()


@contextmanager
def no_warnings() -> Iterator[None]:
    """Ignores this thread's warnings alone."""
    thread: int | None = threading.get_ident()

    class OnThisThread(type):
        def __subclasscheck__(cls, subclass: type) -> bool:
            return threading.get_ident() == thread

    entry: Any = ("ignore", None, OnThisThread("AnyWarning", (Warning,), {}), None, 0)
    filters: Any = warnings.filters
    filters.insert(0, entry)
    try:
        yield
    finally:
        thread = None  # in any copy of the filters too
        with suppress(ValueError):
            filters.remove(entry)


@contextmanager
def building() -> Iterator[None]:
    """Inside, this thread's new parameters go to the meta device, and transformers' dtype holds for it alone."""
    _install_hooks()
    with _one_builder, own_generator():
        token = _is_building.set(True)
        try:
            yield
        finally:
            _is_building.reset(token)


def _to_meta(module: nn.Module, name: str, parameter: nn.Parameter | None) -> nn.Parameter | None:
    if torch.compiler.is_compiling() or not _is_building.get() or parameter is None or parameter.is_meta:
        return None  # a tied parameter is registered twice, and must stay one object
    return nn.Parameter(parameter.to("meta"), parameter.requires_grad)


def _local_dtype(original: Any, _: object, args: Any, kwargs: Any) -> Any:
    return _own_default_dtype(args[0]) if _is_building.get() else original(*args, **kwargs)


@_torch.once
def _install_hooks() -> None:
    """They stay, as adding or removing a hook would fail a thread that is running the hooks."""
    register_module_parameter_registration_hook(_to_meta)  # type: ignore[arg-type]
    wrapt.wrap_function_wrapper("transformers.modeling_utils", "local_torch_dtype", _local_dtype)
