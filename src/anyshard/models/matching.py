"""Checks a model's files against its structure, before any weight is read."""

import warnings
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from anyshard.layout import Shape
from anyshard.models.weights import WeightFiles
from anyshard.quant import QuantFormat, is_linear, linear_shape

FLOATS = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
# Old checkpoints hold attention masks and rotary tables.
_OBSOLETE = (".attn.bias", "masked_bias", "inv_freq")


def match_weights(model: Any, weights: WeightFiles, source: str, stored_as: QuantFormat | None) -> None:
    """A tied weight may be stored under any one of its names."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter].append(name)
    expected: dict[str, Shape] = {}
    for name, module in model.named_modules():
        if stored_as and is_linear(module):
            n, k = linear_shape(module)
            quant_format = replace(stored_as, n=n, k=k)
            expected |= {f"{name}.codes": quant_format.codes_shape, f"{name}.scales": quant_format.scales_shape}
            names.pop(module.weight, None)
    for parameter, aliases in names.items():
        expected |= dict.fromkeys(aliases, tuple(parameter.shape))
        stored = [name for name in aliases if name in weights.shapes]
        for name in aliases if stored else ():
            if name not in stored:
                weights.alias(name, stored[0])
            elif (
                name != stored[0]
                and weights.shapes[name] == weights.shapes[stored[0]]
                and not weights.are_equal(name, stored[0])
            ):
                owner, _, attribute = name.rpartition(".")  # transformers unties these too
                setattr(model.get_submodule(owner), attribute, nn.Parameter(torch.empty_like(parameter)))
                model.config.tie_word_embeddings = False

    if missing := [name for name in expected if name not in weights.shapes]:
        raise ValueError(f"{source} lacks {len(missing)} weight(s) that its config calls for, such as {missing[0]}")
    for name, shape in expected.items():
        if weights.shapes[name] != shape:
            raise ValueError(f"{name} has shape {weights.shapes[name]} in {source}, but its config calls for {shape}")
        packed = {"codes": torch.int32, "scales": torch.float16}.get(name.rpartition(".")[2]) if stored_as else None
        if weights.dtypes[name] not in ([packed] if packed else FLOATS):
            raise ValueError(f"{name} is {weights.dtypes[name]} in {source}, which cannot be read as a weight")
    known = {*expected, *dict(model.named_buffers())}
    if unused := [name for name in weights.shapes if name not in known and not name.endswith(_OBSOLETE)]:
        warnings.warn(
            f"{source} has {len(unused)} weight(s) that the model does not use, such as {unused[0]}", stacklevel=4
        )
