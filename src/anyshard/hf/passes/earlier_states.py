"""Lets a quantized model load a state dict from a release that chose other layers to quantize.

The first release left experts and Falcon's linear layers in floats, and quantized routers. Such a layer takes the
form that it has in the state dict, so that the model is the one that was saved.
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from anyshard.models.matrices import Matrix, output_layers
from anyshard.models.survey import join, parent_of
from anyshard.quant import (
    PackedWeight,
    QuantFormat,
    QuantizedLinear,
    QuantizedStack,
    accept_any_width,
    linear_from_packed,
)


def accept_earlier_states(
    model: nn.Module, layers: Mapping[str, nn.Module], skipped: Mapping[str, QuantFormat]
) -> None:
    """Call it before `layers` take their places. `skipped` has the formats asked of those that stay in floats."""
    for name, layer in layers.items():
        parent, member = model.get_submodule(parent_of(name)), name.rpartition(".")[2]
        if isinstance(layer, QuantizedStack) or type(getattr(parent, member)).__name__ == "FalconLinear":
            parent.register_load_state_dict_pre_hook(_FollowState(member))
    for name, quant_format in skipped.items():
        hook = _FollowState(name.rpartition(".")[2], quant_format)
        model.get_submodule(parent_of(name)).register_load_state_dict_pre_hook(hook)


def accept_any_output_width(model: nn.Module, matrices: Mapping[str, Matrix], layers: Mapping[str, nn.Module]) -> None:
    """Loading widens the output layer, unlike `quantize` and the first release. Their states must fit each other."""
    for name in output_layers(model, matrices):
        if isinstance(layer := layers.get(name), QuantizedLinear):
            accept_any_width(layer)


class _FollowState:
    """A hook on the parent of one such layer."""

    def __init__(self, member: str, quant_format: QuantFormat | None = None) -> None:
        self._member, self._format = member, quant_format

    def __call__(self, parent: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
        key, layer = prefix + self._member, getattr(parent, self._member)
        if isinstance(layer, QuantizedStack) and key in state:
            delattr(parent, self._member)
            setattr(parent, self._member, nn.Parameter(torch.empty_like(state[key], device=layer.codes.device)))
        elif isinstance(layer, QuantizedLinear) and join(key, "weight") in state:
            weight = state[join(key, "weight")]
            linear = nn.Linear(layer.in_features, layer.out_features, False, layer.codes.device, weight.dtype)
            _replace(parent, self._member, linear, layer)
        elif self._format and isinstance(layer, nn.Linear) and join(key, "codes") in state:
            packed = PackedWeight.empty(self._format.sized(layer.out_features, layer.in_features))
            _replace(
                parent, self._member, linear_from_packed(packed, layer.weight.dtype).to(layer.weight.device), layer
            )


def _replace(parent: nn.Module, member: str, new: Any, old: Any) -> None:
    new.bias = old.bias
    setattr(parent, member, new.train(old.training))
