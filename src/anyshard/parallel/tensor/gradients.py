"""Gradients of the parameters that all ranks hold whole, but use on different values."""

from torch import nn

from anyshard.comm import MeshContext
from anyshard.parallel.tensor.mappings import copy_to_region


def sum_gradients(module: nn.Module, context: MeshContext) -> None:
    """Sums a module's gradients over the ranks. It is for a module inside a region, such as a norm of each head."""
    hooks = _SummedGradients(context)
    module.register_forward_pre_hook(hooks.substitute)
    module.register_forward_hook(hooks.restore, always_call=True)


class _SummedGradients:
    """Hides the parameters behind instance attributes for one call. A hook on a parameter would not survive a copy."""

    def __init__(self, context: MeshContext) -> None:
        self.context = context

    def substitute(self, module: nn.Module, args: object) -> None:
        for name, parameter in module.named_parameters(recurse=False):
            vars(module)[name] = copy_to_region(parameter, self.context)

    def restore(self, module: nn.Module, args: object, output: object) -> None:
        for name, _ in module.named_parameters(recurse=False):
            vars(module).pop(name, None)
