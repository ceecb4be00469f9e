"""Gives a module on the meta device its first values, a part at a time, with the module's own code."""

import math
from collections import defaultdict
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from anyshard import _torch
from anyshard.parallel.data import interop
from anyshard.parallel.data.buckets import local_part
from anyshard.parallel.data.sharding.layouts import Part, is_data_shard


class Places:
    """Where each of a module's original tensors is registered, so that what replaces a tied one is tied too."""

    def __init__(self, root: nn.Module) -> None:
        self._root = root
        self._names: dict[Tensor, list[str]] = defaultdict(list)
        for name, tensor in _named_tensors(root):
            self._names[tensor].append(name)

    def current(self, original: Tensor) -> tuple[str, Tensor]:
        """Its first name, and the tensor that is there now."""
        name = self._names[original][0]
        owner, _, attribute = name.rpartition(".")
        return name, getattr(self._root.get_submodule(owner), attribute)

    def put(self, original: Tensor, tensor: Tensor, is_final: bool = False) -> None:
        for name in self._names.pop(original) if is_final else self._names[original]:
            owner, _, attribute = name.rpartition(".")
            setattr(self._root.get_submodule(owner), attribute, tensor)


class Initializer:
    """A part is made whole and plain, so that its random numbers do not depend on the ranks or their shares."""

    def __init__(self, root: nn.Module, places: Places, device: torch.device) -> None:
        self._root, self._places, self._device = root, places, device
        self._names = [name for name, tensor in _named_tensors(root) if tensor.is_meta]
        functions = interop.initializers(root) if self._names else {}
        self._functions = {module: function for module, function in functions.items() if _has_no_values(module)}

    def initialize(self, part: Part) -> None:
        modules = list(_children_first(part.module)) if part.has_submodules else [part.module]
        for module in modules:
            for _, tensor in _torch.own_tensors(module):
                if tensor is not None and tensor.is_meta:
                    self._places.put(tensor, self._unset_like(tensor))
        for module in modules:
            function = self._functions.pop(module, None)
            if function and not _is_tied_to_a_finished_part(module):
                function()

    def _unset_like(self, tensor: Tensor) -> Tensor:
        unset = torch.full(tensor.shape, _unset_value(tensor.dtype), dtype=tensor.dtype, device=self._device)
        return nn.Parameter(unset, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else unset

    def check(self) -> None:
        tensors = dict(_named_tensors(self._root))
        for name in self._names:
            values = local_part(tensors[name])
            is_unset = values.isnan() | (values == _unset_value(values.dtype))
            if values.dtype.is_signed and is_unset.any():
                raise ValueError(
                    f"{name} is on the meta device, and nothing initializes it: give its module a reset_parameters "
                    "method, or make it on a real device"
                )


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


def _is_tied_to_a_finished_part(module: nn.Module) -> bool:
    tensors = [tensor for _, tensor in _named_tensors(module)]
    return not list(module.children()) and all(map(is_data_shard, tensors))


def _children_first(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        yield from _children_first(child)
    yield module
