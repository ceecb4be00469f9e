"""The integer and FP8 formats of compressed-tensors, which llm-compressor writes. Their codes are signed."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard.convert.formats.foreign.bit_fields import count_words, word_fields
from anyshard.convert.formats.foreign.codes import LONG_FORMAT, Codes
from anyshard.convert.formats.foreign.fp8 import FP8_DTYPES, drop_activation_scales, fp8_matrix, tile_of
from anyshard.convert.formats.foreign.matrix import ForeignMatrix, column_order_of, integer_codes, integer_format
from anyshard.convert.formats.foreign.method import (
    FLOATS,
    INTEGERS,
    Method,
    StoredTensors,
    bytes_of,
    count_groups,
    group_size_of,
    read_all,
    read_rows,
)
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.quant import QuantFormat

_LAYOUTS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
# These are folded into the weights. The others must be applied to activations as the model runs.
_FOLDED_TRANSFORMS = ("weight_input", "weight_output")


class _Scheme(NamedTuple):
    """How one group of layers is quantized."""

    is_float: bool
    bits: int
    group_size: int | None
    tile: tuple[int, int] | None  # the rows and columns that share a scale, unless that is a channel or the whole
    is_symmetric: bool
    needs_groups: bool  # a tensor that gives each column's

    def fits(self, scales: LazyTensor, outputs: int, inputs: int) -> bool:
        if self.tile is None:
            return scales.shape in ((), (1,), (1, 1), (outputs, 1))
        return scales.shape == (count_groups(outputs, self.tile[0]), count_groups(inputs, self.tile[1]))


class CompressedTensors(Method):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        groups = [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]
        for layout in [settings.get("format"), *(group["format"] for group in groups if group.get("format"))]:
            if layout not in _LAYOUTS:
                raise ValueError(f"its compressed-tensors format is {layout!r}, and only integers and FP8 can be read")
        if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
            raise ValueError(f"its weights are stored as {sparsity!r}, which cannot be read")
        for name, transform in ((settings.get("transform_config") or {}).get("config_groups") or {}).items():
            if any(each["location"] not in _FOLDED_TRANSFORMS for each in transform["apply"]):
                raise ValueError(f"its transform {name!r} acts on activations, which anyshard cannot do")
        self._schemes = [_scheme_of(group["weights"]) for group in groups]
        if not self._schemes:
            raise ValueError("its compressed-tensors config quantizes no weights")

    def usual_format(self) -> QuantFormat:
        first = self._schemes[0]
        return LONG_FORMAT if first.is_float else integer_format(first.bits, first.group_size, not first.is_symmetric)

    def take_matrices(self, tensors: StoredTensors) -> dict[str, ForeignMatrix]:
        matrices = {f"{layer}.weight": self._take(tensors, layer) for layer in tensors.layers_with(".weight_scale")}
        drop_activation_scales(tensors)
        return matrices

    def _take(self, tensors: StoredTensors, layer: str) -> ForeignMatrix:
        """The tensors' own shapes tell which scheme a layer has."""
        scales = tensors.take(f"{layer}.weight_scale", FLOATS)
        if f"{layer}.weight_packed" in tensors.left:
            stored = tensors.take(f"{layer}.weight_packed", [torch.int32], (None, None))
            outputs, inputs = read_all(tensors.take(f"{layer}.weight_shape", INTEGERS, (2,))).tolist()
            schemes = [each for each in self._schemes if stored.shape == (outputs, count_words(inputs, each.bits))]
        else:
            stored = tensors.take(f"{layer}.weight", [torch.int8, *FP8_DTYPES], (None, None))
            (outputs, inputs), schemes = stored.shape, self._schemes
        is_float = stored.dtype in FP8_DTYPES
        schemes = [each for each in schemes if each.is_float == is_float and each.fits(scales, outputs, inputs)]
        if not schemes:
            raise ValueError(f"the shapes of {layer}'s weight and scales fit none of the config's groups")
        if len({each.tile for each in schemes if count_groups(inputs, each.group_size) > 1}) > 1:
            raise ValueError(f"the shapes of {layer}'s weight and scales fit several of the config's groups")
        scheme = max(schemes, key=lambda each: (each.bits, each.is_symmetric, not each.needs_groups))
        if is_float:
            return fp8_matrix(stored, scales, scheme.tile, layer)
        return _integer_matrix(tensors, layer, scheme, stored, scales, inputs)


def _scheme_of(weights: Mapping[str, Any]) -> _Scheme:
    kind, bits, strategy = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("strategy")
    is_known = bits == 8 if kind == "float" else kind == "int" and type(bits) is int and 2 <= bits <= 8
    if not is_known or strategy not in (None, "tensor", "channel", "group", "block" if kind == "float" else None):
        raise ValueError(f"its weights are of type {kind!r} with {bits!r} bits by {strategy!r}, which cannot be read")
    group_size = group_size_of(weights.get("group_size")) if strategy in (None, "group") else None
    tile = tile_of(weights["block_structure"]) if strategy == "block" else (1, group_size) if group_size else None
    needs_groups = group_size is not None and weights.get("actorder") in (True, "group", "dynamic")
    return _Scheme(kind == "float", bits, group_size, tile, bool(weights.get("symmetric", True)), needs_groups)


def _integer_matrix(
    tensors: StoredTensors, layer: str, scheme: _Scheme, stored: LazyTensor, scales: LazyTensor, inputs: int
) -> ForeignMatrix:
    outputs, bits, group_size = stored.shape[0], scheme.bits, scheme.group_size
    grid = outputs, count_groups(inputs, group_size)
    order = zeros = None
    if scheme.needs_groups or f"{layer}.weight_g_idx" in tensors.left:
        groups = read_all(tensors.take(f"{layer}.weight_g_idx", INTEGERS, (inputs,)))
        order = None if (groups == -1).all() else column_order_of(groups, group_size, f"{layer}.weight_g_idx")
    if not scheme.is_symmetric or f"{layer}.weight_zero_point" in tensors.left:
        zeros = tensors.take(f"{layer}.weight_zero_point", [torch.int32, torch.int8])
        if zeros.shape != ((count_words(outputs, bits), grid[1]) if zeros.dtype is torch.int32 else scales.shape):
            raise ValueError(f"{layer}.weight_zero_point has shape {tuple(zeros.shape)}, which does not fit its scales")

    def unsigned(values: Tensor, count: int) -> Tensor:
        return word_fields(values, bits, count) if values.dtype is torch.int32 else values.short() + 2 ** (bits - 1)

    def load() -> tuple[Tensor, Tensor | None]:
        zero_points = None if zeros is None else unsigned(read_all(zeros).t(), outputs).t().expand(grid)
        return read_all(scales).expand(grid), zero_points

    def read(rows: range) -> Codes:
        (all_scales, all_zeros), own = tensors.loaded(load), slice(rows.start, rows.stop)
        codes, own_zeros = unsigned(read_rows(stored, rows), inputs), None if all_zeros is None else all_zeros[own]
        return integer_codes(codes, all_scales[own], own_zeros, bits, group_size, order)

    quant_format = integer_format(bits, group_size, zeros is not None)
    return ForeignMatrix(f"INT{bits}", (outputs, inputs), bytes_of(stored, scales, zeros), quant_format, read, order)
