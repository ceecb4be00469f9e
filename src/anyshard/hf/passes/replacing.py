"""Puts quantized modules in the places of float ones."""

from collections.abc import Mapping

from torch import nn

from anyshard.models.experts import experts_spec
from anyshard.models.moe_forward import ExpertsForward
from anyshard.quant import QuantizedStack


def replace_layers(model: nn.Module, layers: Mapping[str, nn.Module]) -> None:
    """Each takes the place of the module of that name, wherever that is used, or of a stack of experts' weights."""
    replacements: dict[nn.Module, nn.Module] = {}
    for name, layer in layers.items():
        if isinstance(layer, QuantizedStack):
            owner, _, member = name.rpartition(".")
            _replace_stack(model.get_submodule(owner), member, layer)
        else:
            original = model.get_submodule(name)
            replacements[original] = layer.train(original.training)
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            model.set_submodule(name, replacements[module])


def _replace_stack(experts: nn.Module, name: str, stack: QuantizedStack) -> None:
    if spec := experts_spec(experts):  # which it has until its first stack is replaced
        experts.forward = ExpertsForward(experts, spec)
    delattr(experts, name)
    experts.add_module(name, stack.train(experts.training))
