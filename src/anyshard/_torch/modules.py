"""A module's hooks, members and state dict."""

from typing import Any

import torch
from torch import Tensor, nn

BatchNorm = nn.modules.batchnorm._BatchNorm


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


def forbid_swapping(kind: type[Tensor]) -> None:
    """Makes `Module.to` set the `.data` of this subclass's parameters, as it does for plain ones.

    It would swap each for a new one, which drops its hooks and attributes, and raises while a graph holds it.
    """
    module: Any = torch.nn.modules.module
    is_swapped = module.is_traceable_wrapper_subclass
    module.is_traceable_wrapper_subclass = lambda tensor: type(tensor) is not kind and is_swapped(tensor)


def state_metadata(state_dict: object) -> Any:
    """What a module's state dict records of each submodule, such as its version. Other mappings have None."""
    return getattr(state_dict, "_metadata", None)


def set_state_metadata(state_dict: Any, metadata: object) -> None:
    state_dict._metadata = metadata
