"""Notices code that a user has put into a model, which the native decoder would leave out."""

from typing import NamedTuple

from torch import nn

from anyshard import _torch
from anyshard.hf.native_parts import Unsupported
from anyshard.parallel.data import is_sharded
from anyshard.parallel.tensor import is_harmless_hook
from anyshard.quant import PackedModule, QuantizedEmbedding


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
