"""Notices changes to a model, after which its decoder must be made again, and code that the decoder would leave out."""

from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, nn

from anyshard import _torch
from anyshard.hf.local_heads import config_of
from anyshard.parallel.data import is_sharded
from anyshard.parallel.tensor import is_harmless_hook
from anyshard.quant import PackedModule, QuantizedEmbedding
from anyshard.spec.components import Unsupported
from anyshard.tensor import ShardedTensor, get_local


class Snapshot:
    """A model's submodules, tensors, attributes, config and hooks, as they are now.

    `is_current` runs for each token, so it compares flat lists with no Python loop.
    """

    def __init__(self, model: nn.Module) -> None:
        modules = list(model.modules())
        modules += [each.table for each in modules if isinstance(each, QuantizedEmbedding)]
        submodules = modules[1:]
        # Each entry is a dict and a key in it.
        entries = [(table, key) for each in modules for table in _torch.member_tables(each) for key in table]
        self._watched, self._attributes = modules, list(map(vars, modules))
        entries += [(table, key) for table in self._attributes for key in table if not key.startswith("_")]
        configs = {id(config): config for config in map(config_of, submodules) if config is not None}
        entries += [(vars(config), key) for config in configs.values() for key in vars(config)]
        self._attributes += map(vars, configs.values())  # a new key may matter too
        self._tables: list[dict[str, Any]] = [table for table, _ in entries]
        self._keys = [key for _, key in entries]
        self._values = [table.get(key) for table, key in entries]

        tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
        self._plain = [tensor for tensor in tensors if not isinstance(tensor, ShardedTensor)]
        self._hook_tables = list(
            {id(table): table for each in submodules for table in _torch.hook_tables(each)}.values()
        )
        self._marks = self._current_marks()

    def is_current(self) -> bool:
        values = map(dict.get, self._tables, self._keys)
        return all(map(is_, values, self._values)) and self._marks == self._current_marks()

    def _current_marks(self) -> list[object]:
        # The native decoder keeps the storages that it reads alive, so no other tensor can take one of their addresses.
        return [
            *map(len, self._hook_tables),
            *map(len, self._attributes),
            *map(type, self._watched),
            *map(Tensor.data_ptr, self._plain),
            *map(Tensor.data_ptr, map(get_local, self._sharded)),
        ]


class ModuleCode(NamedTuple):
    """What decides which code one module runs."""

    kind: type[nn.Module]
    functions: dict[str, object]  # those that are set on the module itself


def code_of_submodules(model: nn.Module) -> dict[str, ModuleCode]:
    code = {}
    for name, module in model.named_modules(remove_duplicate=False):
        functions = {key: value for key, value in vars(module).items() if callable(value) and key[0] != "_"}
        functions |= {key: value for key, value in vars(module).items() if callable(getattr(type(module), key, None))}
        functions.pop("table", None)  # a quantized embedding's, which is data
        code[name] = ModuleCode(type(module), functions)
    del code[""]
    return code


def require_unpatched(model: nn.Module, loaded: dict[str, ModuleCode]) -> None:
    """Raises Unsupported if the model's submodules run any code but what they were loaded with."""
    current = code_of_submodules(model)
    if changed := [name for name in current | loaded if current.get(name) != loaded.get(name)]:
        raise Unsupported(f"{changed[0]} has been patched or replaced, as an adapter does")
    for name, module in model.named_modules():
        hooks = [hook for table in _torch.hook_tables(module) for hook in table.values()]
        if name and not all(map(is_harmless_hook, hooks)):
            raise Unsupported(f"{name} has a hook")
        if is_sharded(module):
            raise Unsupported("its parameters are sharded for training")
        if module.training and not isinstance(module, (PackedModule, QuantizedEmbedding)):
            raise Unsupported(f"{name or 'it'} is in training mode")
