"""Finds the Python code that a model's layers run. The native decoder stands for it only as long as it is unpatched."""

import inspect
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.util import find_spec
from operator import call, is_
from types import CodeType, FunctionType, ModuleType
from typing import Any

from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from anyshard.models.describing import ATTENTIONS

# transformers wraps its own functions with those of `kernels`.
_LIBRARIES = ("anyshard", "kernels", "torch", "transformers")
_KNOWN_FOLDERS = tuple(os.path.dirname(str(spec.origin)) + os.sep for spec in map(find_spec, _LIBRARIES) if spec)


class LayerCode:
    """The places, such as a module's globals, from which these classes' `forward`s take functions, as they are now."""

    def __init__(self, classes: Iterable[type[nn.Module]]) -> None:
        self._classes = list(dict.fromkeys(classes))
        self._places: dict[tuple[int, str], tuple[Mapping[str, Any], str]] = {}
        self._visited: set[tuple[FunctionType, type | None]] = set()
        self._foreign: list[str] = []
        for kind in self._classes:
            self._visit_method(kind, "forward")
            if hasattr(kind, "_apply_gate"):  # which quantized experts call from a `forward` of their own
                self._visit_method(kind, "_apply_gate")
        for table in (ALL_ATTENTION_FUNCTIONS._global_mapping, ALL_ATTENTION_FUNCTIONS._local_mapping):
            for name in ATTENTIONS:
                self._record(table, name)
                self._visit(table.get(name), owner=None)
        self._getters = [table.get for table, _ in self._places.values()]
        self._names = [name for _, name in self._places.values()]
        self._functions = list(map(call, self._getters, self._names))

    def __reduce__(self) -> tuple[Any, ...]:
        return LayerCode, (self._classes,)

    def patched_name(self) -> str | None:
        """The name of a function that has been replaced since, or that was not the libraries' own to begin with."""
        if all(map(is_, map(call, self._getters, self._names), self._functions)):  # no Python loop for each token
            return self._foreign[0] if self._foreign else None
        return next(name for get, name, old in zip(self._getters, self._names, self._functions) if get(name) is not old)

    def _record(self, table: Mapping[str, Any], name: str) -> None:
        self._places[id(table), name] = table, name
        if name in table and not _is_known(table[name]):
            self._foreign.append(name)

    def _visit_method(self, kind: type, name: str) -> None:
        for base in kind.__mro__:
            self._record(vars(base), name)
            if name in vars(base):
                self._visit(vars(base)[name], kind)
                return

    def _visit(self, function: object, owner: type | None) -> None:
        """Records what a function names: methods of its `owner`, globals, and functions of modules among those."""
        if isinstance(function, nn.Module):  # as `kernels` makes of a function
            self._visit_method(type(function), "forward")
        if not isinstance(function, FunctionType) or (function, owner) in self._visited:
            return
        self._visited.add((function, owner))
        if function.__module__.startswith("anyshard."):  # which multiplies with the native decoder's own kernels
            return
        for cell in function.__closure__ or ():  # where a decorator keeps what it wraps
            with suppress(ValueError):
                self._visit(cell.cell_contents, owner)
        names = list(dict.fromkeys(_names_in(function.__code__)))
        for name in names:
            if owner and inspect.isfunction(getattr(owner, name, None)) and not hasattr(nn.Module, name):
                self._visit_method(owner, name)
            value = function.__globals__.get(name)
            if isinstance(value, ModuleType):
                self._visit_module(value, names, seen=set())
            elif _is_function(value):
                self._record(function.__globals__, name)
                if isinstance(value, nn.Module) or getattr(value, "__module__", None) == function.__module__:
                    self._visit(value, owner=None)

    def _visit_module(self, module: ModuleType, names: list[str], seen: set[ModuleType]) -> None:
        if module in seen or module.__name__.partition(".")[0] != "torch":
            return
        seen.add(module)
        for name in names:
            value = vars(module).get(name)
            if isinstance(value, ModuleType):
                self._visit_module(value, names, seen)
            elif _is_function(value):
                self._record(vars(module), name)


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _is_function(value: object) -> bool:
    return callable(value) and not isinstance(value, type)


def _is_known(function: Any) -> bool:
    """Goes by the file of its code, as `functools.wraps` gives a patch the name and module of the original."""
    if isinstance(function, FunctionType):
        return function.__code__.co_filename.startswith(_KNOWN_FOLDERS)
    if wrapped := getattr(function, "__wrapped__", None):  # as by `functools.cache`
        return _is_known(wrapped)
    return inspect.isbuiltin(function) or type(function).__module__.partition(".")[0] in (*_LIBRARIES, "typing")
