"""Gives a module on the meta device its first values, a part at a time, with the module's own code."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from anyshard import _torch
from anyshard.parallel.data import interop
from anyshard.parallel.data.buckets import local_part
from anyshard.parallel.data.sharding.layouts import Part
from anyshard.tensor import ShardedTensor, get_spec, map_tensors, tensors_in


class _Place(NamedTuple):
    name: str  # in full
    owner: nn.Module
    attribute: str


class Places:
    """Where each of a module's original tensors is registered, so that what replaces a tied one is tied too."""

    def __init__(self, root: nn.Module) -> None:
        self._places: dict[Tensor, list[_Place]] = defaultdict(list)
        for prefix, owner in root.named_modules():
            for attribute, tensor in _torch.own_tensors(owner):
                self._places[tensor].append(_Place(f"{prefix}.{attribute}".removeprefix("."), owner, attribute))

    def current(self, original: Tensor) -> tuple[str, Tensor]:
        """Its first name, and the tensor that is there now."""
        first = self._places[original][0]
        return first.name, getattr(first.owner, first.attribute)

    def put(self, original: Tensor, tensor: Tensor) -> None:
        for place in self._places[original]:
            setattr(place.owner, place.attribute, tensor)

    def forget(self, original: Tensor) -> None:
        """Lets its memory be freed."""
        del self._places[original]


class Initializer:
    """A part is made whole and plain, so that its random numbers do not depend on the ranks or their shares."""

    def __init__(self, root: nn.Module, places: Places, device: torch.device) -> None:
        self._root, self._places, self._device = root, places, device
        self._names = [name for name, tensor in _named_tensors(root) if tensor.is_meta]
        # No value of an unsigned dtype can stand for "unset", so its version shows whether it has been written.
        self._unsigned: dict[Tensor, int] = {}
        functions = interop.initializers(root) if self._names else {}
        self._functions = {module: function for module, function in functions.items() if _has_no_values(module)}
        if self._functions:
            _refuse_lost_values(root, self._functions)

    def initialize(self, part: Part) -> None:
        modules = list(_children_first(part.module)) if part.includes_submodules else [part.module]
        for module in modules:
            for _, tensor in _torch.own_tensors(module):
                if tensor is not None and tensor.is_meta:
                    self._places.put(tensor, self._unset_like(tensor))
        for module in modules:
            if function := self._functions.pop(module, None):
                # A module with no submodules meets a sharded weight only if that is tied, and so has its values.
                with _WritingWholes(drops_writes=not list(module.children())):
                    function()

    def _unset_like(self, tensor: Tensor) -> Tensor:
        unset = torch.full(tensor.shape, _unset_value(tensor.dtype), dtype=tensor.dtype, device=self._device)
        if not tensor.dtype.is_signed:
            self._unsigned[unset] = _torch.version(unset)
        return nn.Parameter(unset, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else unset

    def _is_unset(self, tensor: Tensor) -> bool:
        if not tensor.dtype.is_signed:
            return self._unsigned.get(tensor) == _torch.version(tensor)
        values = local_part(tensor)
        return bool((values.isnan() | (values == _unset_value(values.dtype))).any())

    def check(self) -> None:
        tensors = dict(_named_tensors(self._root))
        for name in self._names:
            if self._is_unset(tensors[name]):
                raise ValueError(
                    f"{name} is on the meta device, and nothing initializes it: give its module a reset_parameters "
                    "method, or make it on a real device"
                )


def _refuse_lost_values(root: nn.Module, initializers: Mapping[nn.Module, Callable[[], object]]) -> None:
    """Raises if a parameter has been written more often than a trial run of the initializers writes it."""
    _torch.watch_meta_writes()
    trusted = {parameter for model in interop.models_of_transformers(root) for parameter in model.parameters()}
    named = {name: each for name, each in root.named_parameters() if each.is_meta and each not in trusted}
    before = {name: (_torch.version(each), _torch.count_meta_writes(each)) for name, each in named.items()}
    for module, initialize in initializers.items():
        if not trusted.issuperset(module.parameters()):
            # A constructor runs the module's own first, even if a model's then takes its place.
            for function in (each for each in {interop.own_initializer(module), initialize} if each):
                with suppress(RuntimeError):  # from code that reads values, and so cannot have run in a constructor
                    function()
    for name, parameter in named.items():
        version, writes = before[name]
        if 2 * version > _torch.version(parameter) or 2 * writes > _torch.count_meta_writes(parameter):
            raise ValueError(
                f"{name} was given values on the meta device, which would be lost. Move that code from __init__ "
                "into a reset_parameters method, of any module above, or build the module on a real device"
            )
        if version and not writes and _torch.count_meta_writes(parameter):
            warnings.warn(
                "the module was built on the meta device before anyshard.init(), so values that its __init__ gave "
                "outside reset_parameters may be lost unnoticed: call anyshard.init() first",
                stacklevel=1,
            )


class _WritingWholes(TorchFunctionMode):
    """A module's code may also write to earlier parts, which are sharded by then. Each such write runs on the whole."""

    def __init__(self, drops_writes: bool) -> None:
        super().__init__()
        self._drops_writes = drops_writes

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        target = next(tensors_in([args, kwargs]), None)
        is_write = name.endswith("_") and not name.endswith("__") and name != "requires_grad_"
        if not is_write or not isinstance(target, ShardedTensor):
            return func(*args, **kwargs)
        if not self._drops_writes:
            args, kwargs = map_tensors(lambda x: x.full_tensor() if isinstance(x, ShardedTensor) else x, (args, kwargs))
            whole = func(*args, **kwargs)
            get_spec(target).context.broadcast(whole)
            target.copy_(whole)
        return target


def _unset_value(dtype: torch.dtype) -> float:
    if dtype.is_floating_point or dtype.is_complex:
        return math.nan
    return torch.iinfo(dtype).min if dtype.is_signed else 0


def _named_tensors(root: nn.Module) -> list[tuple[str, Tensor]]:
    return [*root.named_parameters(remove_duplicate=False), *root.named_buffers(remove_duplicate=False)]


def _has_no_values(module: nn.Module) -> bool:
    """Whether initializing it would overwrite no parameter's values."""
    needs_values = any(tensor.is_meta for _, tensor in _named_tensors(module))
    return needs_values and all(parameter.is_meta for parameter in module.parameters())


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module
