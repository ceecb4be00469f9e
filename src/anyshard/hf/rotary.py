"""Rotary embeddings whose frequencies depend on the length of the sequence."""

from typing import Any

import torch
from torch import Tensor

from anyshard.hf.native_model import BaseModel

_CHANGING_TYPES = ("dynamic", "longrope")


def changing_rope_types(base: BaseModel) -> dict[str | None, str]:
    """Those among the model's, by the type of layer. The key is None where all layers have one."""
    if base.spec.rotary is None:
        return {}
    types: Any = getattr(getattr(base.module, base.spec.rotary, None), "rope_type", {})
    by_layer = types if isinstance(types, dict) else {None: types}
    return {layer_type: kind for layer_type, kind in by_layer.items() if kind in _CHANGING_TYPES}


def update_frequencies(base: BaseModel, positions: Tensor) -> None:
    """Lets the rotary embedding choose its frequencies for a call with these positions."""
    for layer_type in changing_rope_types(base):
        rotary = getattr(base.module, str(base.spec.rotary))
        rotary(torch.empty(0), positions.max().view(1, 1), *([layer_type] if layer_type else []))
