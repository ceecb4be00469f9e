"""AWQ, in AutoAWQ's GEMM layout. Each word holds the codes of 8 channels for one input."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anyshard.convert.formats.foreign.bit_fields import word_fields
from anyshard.convert.formats.foreign.codes import Codes
from anyshard.convert.formats.foreign.matrix import ForeignMatrix, integer_codes, integer_format
from anyshard.convert.formats.foreign.method import (
    FLOATS,
    Method,
    StoredTensors,
    bytes_of,
    count_groups,
    group_size_of,
    read_all,
)
from anyshard.quant import QuantFormat

_BITS = 4
_FIELD_OF_CHANNEL = (0, 4, 1, 5, 2, 6, 3, 7)
_IN_WORD = len(_FIELD_OF_CHANNEL)


class Awq(Method):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
        if layout != "gemm":
            raise ValueError(f"its AWQ weights are in the layout {layout!r}, and only 'gemm' can be read")
        if (bits := settings.get("bits", _BITS)) != _BITS:
            raise ValueError(f"its AWQ weights have {bits!r} bits, and only {_BITS} can be read")
        self._group_size = group_size_of(settings.get("group_size", settings.get("q_group_size", 128)))

    def usual_format(self) -> QuantFormat:
        return integer_format(_BITS, self._group_size, zero_point=True)

    def take_matrices(self, tensors: StoredTensors) -> dict[str, ForeignMatrix]:
        matrices = {f"{layer}.weight": self._take(tensors, layer) for layer in tensors.layers_with(".qweight")}
        if scaled := tensors.layers_with(".scales"):
            raise ValueError(f"AWQ has scaled the activation {scaled[0]}, which anyshard cannot do")
        return matrices

    def _take(self, tensors: StoredTensors, layer: str) -> ForeignMatrix:
        words = tensors.take(f"{layer}.qweight", [torch.int32], (None, None))
        inputs, word_count = words.shape
        outputs, groups = word_count * _IN_WORD, count_groups(inputs, self._group_size)
        scales = tensors.take(f"{layer}.scales", FLOATS, (groups, outputs))
        zeros = tensors.take(f"{layer}.qzeros", [torch.int32], (groups, word_count))

        def load() -> list[Tensor]:
            return [read_all(words).T, read_all(scales).T, _by_channel(read_all(zeros).T)]

        def read(rows: range) -> Codes:
            all_words, all_scales, all_zeros = tensors.loaded(load)
            covering = all_words[rows.start // _IN_WORD : -(-rows.stop // _IN_WORD)]
            codes, own = _by_channel(covering).narrow(0, rows.start % _IN_WORD, len(rows)), slice(rows.start, rows.stop)
            return integer_codes(codes, all_scales[own], all_zeros[own], _BITS, self._group_size)

        return ForeignMatrix("AWQ 4-bit", (outputs, inputs), bytes_of(words, scales, zeros), self.usual_format(), read)


def _by_channel(words: Tensor) -> Tensor:
    """Turns each row of words into 8 rows of codes."""
    fields = word_fields(words, _BITS, words.shape[1] * _IN_WORD).unflatten(1, (-1, _IN_WORD))
    return torch.stack([fields[..., field] for field in _FIELD_OF_CHANNEL], dim=1).flatten(0, 1)
