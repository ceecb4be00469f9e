"""Keeps true what a transformers model learns from its parameters, though quantized weights are not among them."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import nn

from anyshard.hf.save_pretrained import transformers_models_in
from anyshard.models.matrices import Matrix
from anyshard.quant import QuantizedLinear


def count_packed_parameters(model: nn.Module, matrices: Mapping[str, Matrix]) -> None:
    """Makes `num_parameters` count these weights once they are quantized. Call it while they are still floats."""
    packed = {model.get_parameter(matrix.parameter) for matrix in matrices.values() if _is_stored(model, matrix)}
    for module in transformers_models_in(model):
        if not hasattr(type(module), "num_parameters"):  # a wrapper, such as peft's
            continue
        own = {parameter for parameter in module.parameters() if parameter in packed}
        tables = {each.weight for each in module.modules() if isinstance(each, nn.Embedding) and each.weight in own}
        counts = sum(each.numel() for each in own), sum(each.numel() for each in tables)
        earlier = vars(module).get("num_parameters") or partial(type(module).num_parameters, module)  # type: ignore[attr-defined]
        vars(module)["num_parameters"] = partial(_num_parameters, earlier, *counts)


def _is_stored(model: nn.Module, matrix: Matrix) -> bool:
    """A parametrized weight is not: it is computed from others."""
    owner, _, name = matrix.parameter.rpartition(".")
    return name in dict(model.get_submodule(owner).named_parameters(recurse=False))


def _num_parameters(
    count_floats: Any, packed: int, in_tables: int, only_trainable: bool = False, exclude_embeddings: bool = False
) -> int:
    count = count_floats(only_trainable=only_trainable, exclude_embeddings=exclude_embeddings)
    if only_trainable:
        return count
    return count + packed - (in_tables if exclude_embeddings else 0)


def keep_dtype_known(model: nn.Module) -> None:
    """A model's `dtype` and `device` are those of its first parameter. This gives one to a model with none left."""
    for module in reversed(transformers_models_in(model)):
        layers = [each for each in module.modules() if isinstance(each, QuantizedLinear)]
        if layers and next(module.parameters(), None) is None:
            like: Any = layers[0].weight
            module.add_module("dtype_marker", _DtypeMarker(like.dtype, like.device))


class _DtypeMarker(nn.Module):
    """Holds an empty parameter, which is no part of the state dict."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.empty = nn.Parameter(torch.empty(0, dtype=dtype, device=device), requires_grad=False)

    def _save_to_state_dict(self, *args: Any) -> None:
        pass

    def _load_from_state_dict(self, *args: Any) -> None:
        pass
