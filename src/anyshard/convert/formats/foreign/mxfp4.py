"""MXFP4: blocks of 32 floats of 4 bits, which share a power of two. gpt-oss stores its experts so."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anyshard.convert.formats.foreign.bit_fields import byte_fields
from anyshard.convert.formats.foreign.codes import Codes
from anyshard.convert.formats.foreign.matrix import ForeignMatrix
from anyshard.convert.formats.foreign.method import Method, StoredTensors, bytes_of, read_all
from anyshard.convert.formats.lazy_tensor import LazyTensor
from anyshard.quant import BLOCK, QuantFormat

MXFP4_FORMAT = QuantFormat.of_scheme("mxfp4")  # whose levels are twice the values
_EXPONENT_BIAS = 127


def mxfp4_codes(fields: Tensor, exponents: Tensor) -> Codes:
    """Takes each row's 4-bit floats, and the exponent of each of its blocks."""
    return Codes(MXFP4_FORMAT, fields, (exponents.float() - _EXPONENT_BIAS - 1).exp2())


class Mxfp4(Method):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        pass

    def usual_format(self) -> QuantFormat:
        return MXFP4_FORMAT

    def is_expected_to_cover(self, is_stack: bool) -> bool:
        return is_stack

    def take_matrices(self, tensors: StoredTensors) -> dict[str, ForeignMatrix]:
        return {stack: _take(tensors, stack) for stack in tensors.layers_with("_blocks")}


def _take(tensors: StoredTensors, stack: str) -> ForeignMatrix:
    blocks = tensors.take(f"{stack}_blocks", [torch.uint8], (None, None, None, BLOCK // 2))
    experts, outputs, block_count, _ = blocks.shape
    exponents = tensors.take(f"{stack}_scales", [torch.uint8], (experts, outputs, block_count))

    def read(rows: range) -> Codes:
        return mxfp4_codes(byte_fields(_rows_of(blocks, rows).flatten(1), 4), _rows_of(exponents, rows))

    shape = experts, outputs, block_count * BLOCK
    return ForeignMatrix("MXFP4", shape, bytes_of(blocks, exponents), MXFP4_FORMAT, read, is_transposed=True)


def _rows_of(stack: LazyTensor, rows: range) -> Tensor:
    """Some rows of one expert."""
    expert, first = divmod(rows.start, stack.shape[1])
    return read_all(stack[expert : expert + 1, first : first + len(rows)])[0]
