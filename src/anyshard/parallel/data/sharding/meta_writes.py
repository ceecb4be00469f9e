"""Finds values that a constructor has given a tensor on the meta device, which no initializer would give it again."""

import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from types import FunctionType
from typing import Any

from torch import Tensor, nn

from anyshard import _torch
from anyshard.parallel.data import interop

_writes_by_storage: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


def _count_write(kernel: Callable[..., Tensor], /, tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    if type(tensor) in (Tensor, nn.Parameter) and tensor.is_meta and not tensor.is_sparse:
        storage = tensor.untyped_storage()
        _writes_by_storage[storage] = _writes_by_storage.get(storage, 0) + 1
    return kernel(tensor, *args, **kwargs)


def _count_calls(initializer: Any) -> None:
    """Changes the function in place, as other code may already hold it, and may pickle it by its name."""

    def run(*args: Any, _counted: Any, **kwargs: Any) -> Any:
        return _counted(*args, **kwargs)

    initializer.__wrapped__ = own = FunctionType(
        initializer.__code__, initializer.__globals__, argdefs=initializer.__defaults__
    )
    initializer.__code__, initializer.__kwdefaults__ = run.__code__, {"_counted": partial(_count_write, own)}


# A write through `.data` leaves no other trace. Modules are built before they are wrapped, so this starts on import.
for _op in ("normal_", "uniform_", "zero_", "fill_.Scalar", "copy_"):
    _torch.wrap_kernel(_op, "meta", _count_write)
for _initializer in (nn.init.trunc_normal_, nn.init.orthogonal_, nn.init.dirac_, nn.init.sparse_):
    _count_calls(_initializer)  # these run no op on the meta device


def _counts(tensor: Tensor) -> tuple[int, int]:
    return _torch.version(tensor), _writes_by_storage.get(tensor.untyped_storage(), 0)


def refuse_lost_values(root: nn.Module, initializers: Mapping[nn.Module, Callable[[], object]]) -> None:
    """Raises if a parameter has been written more often than a trial run of the initializers writes it."""
    trusted = {parameter for model in interop.models_of_transformers(root) for parameter in model.parameters()}
    named = {name: each for name, each in root.named_parameters() if each.is_meta and each not in trusted}
    before = {name: _counts(each) for name, each in named.items()}
    for module, initialize in initializers.items():
        if not trusted.issuperset(module.parameters()):
            # A constructor runs the module's own first, even if a model's then takes its place.
            for function in {interop.own_initializer(module), initialize} - {None}:
                _try(function)
    for name, parameter in named.items():
        if any(earlier > now - earlier for earlier, now in zip(before[name], _counts(parameter))):
            raise ValueError(
                f"{name} was given values on the meta device, which would be lost. Move that code from __init__ "
                "into a reset_parameters method, of any module above, or build the module on a real device"
            )


def _try(function: Any) -> None:
    with suppress(RuntimeError):  # from code that reads values, and so cannot have run in a constructor either
        function()
