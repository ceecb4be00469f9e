"""Weights in 8-bit floats, with a scale for each tile. A tile may be a channel, a group of one, or the whole."""

from collections.abc import Mapping
from typing import Any

import torch

from anyshard.convert.formats.foreign.codes import LONG_FORMAT, Codes, per_column, rounded
from anyshard.convert.formats.foreign.matrix import ForeignMatrix
from anyshard.convert.formats.foreign.method import (
    FLOATS,
    Method,
    StoredTensors,
    bytes_of,
    count_groups,
    read_all,
    read_rows,
)
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.quant import QuantFormat

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)


class Fp8(Method):
    """transformers' and vLLM's own `quant_method`, whose name GPTQModel uses too."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._tile = tile_of(settings.get("weight_block_size"))
        # Only GPTQModel states this, and only its scales are divisors. The others' are factors, whatever their name.
        if (semantics := settings.get("weight_scale_semantics")) not in (None, "inverse"):
            raise ValueError(f"its weight_scale_semantics is {semantics!r}, and only 'inverse' can be read")
        self._divides = semantics == "inverse"

    def usual_format(self) -> QuantFormat:
        return LONG_FORMAT

    def take_matrices(self, tensors: StoredTensors) -> dict[str, ForeignMatrix]:
        matrices = {}
        for suffix in (".weight_scale_inv", ".weight_scale"):
            for layer in tensors.layers_with(suffix):
                scales = tensors.take(layer + suffix, FLOATS)
                values = tensors.take(f"{layer}.weight", FP8_DTYPES, (None, None))
                matrices[f"{layer}.weight"] = fp8_matrix(values, scales, self._tile, layer, self._divides)
        drop_activation_scales(tensors)
        return matrices


def tile_of(stated: Any) -> tuple[int, int] | None:
    if stated is None:
        return None
    if not isinstance(stated, list) or len(stated) != 2 or not all(type(size) is int and size > 0 for size in stated):
        raise ValueError(f"its blocks have the shape {stated!r}")
    return stated[0], stated[1]


def fp8_matrix(
    values: LazyTensor, scales: LazyTensor, tile: tuple[int, int] | None, layer: str, divides: bool = False
) -> ForeignMatrix:
    """With no `tile`, there is one scale, or one for each channel."""
    outputs, inputs = values.shape
    height, width = tile or (outputs if scales.shape.numel() == 1 else 1, inputs)
    grid = count_groups(outputs, height), count_groups(inputs, width)
    if scales.shape != grid and (tile or scales.shape.numel() != grid[0]):
        raise ValueError(f"the scales of {layer} have shape {tuple(scales.shape)}, and should have {grid}")

    def read(rows: range) -> Codes:
        by_row = read_all(scales).view(grid).float()[torch.arange(rows.start, rows.stop) // height]
        factors = per_column(1 / by_row if divides else by_row, width, inputs)
        return rounded(read_rows(values, rows).float() * factors, LONG_FORMAT.bits)

    return ForeignMatrix("FP8", (outputs, inputs), bytes_of(values, scales), LONG_FORMAT, read)


def drop_activation_scales(tensors: StoredTensors) -> None:
    """The kernels and the cache choose their own, block by block."""
    of_layers = [f"{side}_{kind}" for side in ("input", "output") for kind in ("scale", "zero_point")]
    of_attention = ["kv_scale", *(f"{side}_{kind}" for side in "qkv" for kind in ("scale", "zero_point"))]
    for name in list(tensors.left):
        if name.rpartition(".")[2] in (*of_layers, *of_attention, "activation_scale"):
            del tensors.left[name]
