"""A quantized weight's tensors. docs/quantization.md describes how they are stored."""

from math import isfinite
from typing import NamedTuple

import torch
from torch import Tensor

from anyshard._buffers import allocate
from anyshard.spec.quant_format import QuantFormat


class PackedWeight(NamedTuple):
    """A quantized weight as the kernels read it, or a stack of them."""

    format: QuantFormat
    codes: Tensor  # int32
    scales: Tensor  # int16, which holds the bits of float16, and of any factors
    column_scales: Tensor | None = None  # int16, which holds the bits of bfloat16, if it is rotated
    column_order: Tensor | None = None  # int32, if it is permuted

    @staticmethod
    def empty(quant_format: QuantFormat, stack_shape: tuple[int, ...] = ()) -> "PackedWeight":
        """A weight on the CPU whose values are still to be written."""
        return PackedWeight(
            quant_format,
            allocate(stack_shape + quant_format.codes_shape, torch.int32),
            allocate(stack_shape + quant_format.scales_shape, torch.int16),
            allocate(stack_shape + quant_format.column_scales_shape, torch.int16) if quant_format.rotated else None,
            allocate((*stack_shape, quant_format.k), torch.int32) if quant_format.permuted else None,
        )

    @property
    def named_tensors(self) -> dict[str, Tensor]:
        """Those that it has, by their fields' names."""
        return {name: each for name, each in zip(self._fields, self) if isinstance(each, Tensor)}

    @property
    def tensors(self) -> list[Tensor]:
        return list(self.named_tensors.values())

    def expert(self, index: int) -> "PackedWeight":
        """One weight of a stack, which shares its memory."""
        return PackedWeight(self.format, **{name: each[index] for name, each in self.named_tensors.items()})

    def copy_(self, source: "PackedWeight") -> None:
        if source.format != self.format:
            raise ValueError(f"cannot copy a weight of {source.format} into one of {self.format}")
        for own, other in zip(self.tensors, source.tensors):
            own.copy_(other)

    def check(self, stack_shape: tuple[int, ...] = ()) -> None:
        """Raises unless the tensors have the shapes and dtypes of the format."""
        quant_format = self.format
        _check("codes", self.codes, torch.int32, stack_shape + quant_format.codes_shape)
        _check("scales", self.scales, torch.int16, stack_shape + quant_format.scales_shape)
        if quant_format.rotated != (self.column_scales is not None):
            raise ValueError("the packed weight is damaged: it needs column scales if it is rotated, and only then")
        if self.column_scales is not None:
            _check("column scales", self.column_scales, torch.int16, stack_shape + quant_format.column_scales_shape)
        if quant_format.permuted != (self.column_order is not None):
            raise ValueError("the packed weight is damaged: it needs a column order if it is permuted, and only then")
        if self.column_order is not None:
            _check("column indices", self.column_order, torch.int32, (*stack_shape, quant_format.k))

    def check_values(self) -> None:
        order = self.column_order
        if order is not None and (order.sort().values != torch.arange(self.format.k, device=order.device)).any():
            raise ValueError("the packed column order is damaged: it does not name each input once")
        named = {"scales": self.scales[..., : self.format.float_fields, :].view(torch.float16)}
        if self.column_scales is not None:
            named["column scales"] = self.column_scales.view(torch.bfloat16)
        for name, values in named.items():
            if not values.is_meta and not is_finite(values):
                raise ValueError(f"the packed {name} are damaged: they hold NaN or infinity")


def is_finite(values: Tensor) -> bool:
    """It takes a tenth of the time of `isfinite().all()`."""
    return not values.numel() or all(map(isfinite, values.aminmax()))


def _check(name: str, found: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> None:
    if found.shape != shape or found.dtype != dtype or not found.is_contiguous():
        raise ValueError(
            f"the packed {name} are damaged: expected contiguous {dtype} of shape {shape}, "
            f"found {found.dtype} of shape {tuple(found.shape)}"
        )
