"""GPTQ, as AutoGPTQ and GPTQModel store it. Each column of `qweight` holds a channel's codes."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anyshard.convert.formats.foreign.bit_fields import count_words, word_fields
from anyshard.convert.formats.foreign.codes import Codes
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
)
from anyshard.quant import QuantFormat

_WIDTHS = (2, 3, 4, 8)
_ONE_IN_EACH_FIELD = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


class Gptq(Method):
    def __init__(self, settings: Mapping[str, Any]) -> None:
        layout = settings.get("checkpoint_format") or settings.get("format") or "gptq"
        if settings.get("is_marlin_format"):
            layout = "marlin"
        if layout not in ("gptq", "gptq_v2"):
            raise ValueError(
                f"its GPTQ weights are in the layout {layout!r}, and only 'gptq' and 'gptq_v2' can be read"
            )
        self._stores_one_less = layout == "gptq"
        self._bits, self._group_size = _checked_bits(settings.get("bits")), group_size_of(settings.get("group_size"))
        self._is_symmetric = settings.get("sym", True)
        self._needs_groups = bool(settings.get("desc_act")) and not settings.get("static_groups")
        self._layers_differ = bool(settings.get("dynamic"))

    def usual_format(self) -> QuantFormat:
        return integer_format(self._bits, self._group_size, zero_point=not self._is_symmetric)

    def take_matrices(self, tensors: StoredTensors) -> dict[str, ForeignMatrix]:
        return {f"{layer}.weight": self._take(tensors, layer) for layer in tensors.layers_with(".qweight")}

    def _take(self, tensors: StoredTensors, layer: str) -> ForeignMatrix:
        words = tensors.take(f"{layer}.qweight", [torch.int32], (None, None))
        (word_count, outputs), bits, group_size = words.shape, self._bits, self._group_size
        inputs, order = word_count * 32 // bits, None
        if f"{layer}.g_idx" in tensors.left or self._needs_groups:  # the first files have none
            groups = read_all(tensors.take(f"{layer}.g_idx", INTEGERS, (None,)))
            inputs = len(groups)
            if self._layers_differ:
                bits = _checked_bits(word_count * 32 // inputs)
                group_size = int((groups == 0).sum()) if groups.any() else None
            order = column_order_of(groups, group_size, f"{layer}.g_idx")
        if word_count != count_words(inputs, bits):
            raise ValueError(f"{layer}.qweight has {word_count} words for {inputs} codes of {bits} bits")
        group_count = count_groups(inputs, group_size)
        scales = tensors.take(f"{layer}.scales", FLOATS, (group_count, outputs))
        zeros = tensors.take(f"{layer}.qzeros", [torch.int32], (group_count, count_words(outputs, bits)))

        distinct, middle = self._zero_points(read_all(zeros), bits, outputs).unique().tolist(), 2 ** (bits - 1)
        has_zero_points = distinct != [middle]
        if self._is_symmetric and distinct in ([middle - 1], [middle + 1]):
            raise ValueError(
                f"{layer}.qzeros is off by one for symmetric weights: the config's checkpoint_format is wrong"
            )

        def load() -> list[Tensor]:
            return [read_all(words).T, read_all(scales).T, self._zero_points(read_all(zeros), bits, outputs).T]

        def read(rows: range) -> Codes:
            own_words, own_scales, own_zeros = (each[rows.start : rows.stop] for each in tensors.loaded(load))
            codes = word_fields(own_words, bits, inputs)
            return integer_codes(codes, own_scales, own_zeros if has_zero_points else None, bits, group_size, order)

        quant_format = integer_format(bits, group_size, has_zero_points)
        nbytes = bytes_of(words, scales, zeros)
        return ForeignMatrix(f"GPTQ {bits}-bit", (outputs, inputs), nbytes, quant_format, read, order)

    def _zero_points(self, words: Tensor, bits: int, count: int) -> Tensor:
        if not self._stores_one_less:
            return word_fields(words, bits, count)
        if bits == 3:
            return (word_fields(words, bits, count) + 1) % 8
        # The ones were subtracted from whole words, so a zero point of 0 has borrowed from its neighbour.
        return word_fields(words + _ONE_IN_EACH_FIELD[bits], bits, count)


def _checked_bits(bits: Any) -> int:
    if type(bits) is not int or bits not in _WIDTHS:
        raise ValueError(f"its GPTQ weights have {bits!r} bits, and only 2, 3, 4 and 8 can be read")
    return bits
