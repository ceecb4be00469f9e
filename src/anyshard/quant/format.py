"""The sizes of a quantized weight. It is stored in panels of 16 channels: see csrc/quant/format.h."""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

PANEL = 16
BLOCK = 32


@dataclass(frozen=True)
class QuantFormat:
    n: int
    k: int
    bits: int
    group_size: int | None
    zero_point: bool
    # Stored columns before the first real one. They keep a piece of a larger weight on that weight's grid.
    lead: int = 0

    def __post_init__(self) -> None:
        if type(self.bits) is not int or not 1 <= self.bits <= 8:
            raise ValueError(f"bits must be a whole number from 1 to 8, not {self.bits!r}")
        size = self.group_size
        if size is not None and (type(size) is not int or size <= 0 or size % BLOCK):
            raise ValueError(
                f"group_size must be a positive multiple of {BLOCK}, or None for one group per channel, not {size!r}"
            )
        if min(self.n, self.k, self.lead) < 0:
            raise ValueError(f"a weight cannot have a negative size: {self}")

    @staticmethod
    def unsized(bits: int, group_size: int | None, zero_point: bool = False) -> "QuantFormat":
        """Checked settings, for layers whose sizes are not known yet."""
        return QuantFormat(0, 0, bits, group_size, zero_point)

    @cached_property
    def blocks(self) -> int:
        return -(-(self.lead + self.k) // BLOCK)

    @cached_property
    def group_blocks(self) -> int:
        return max(1, self.blocks) if self.group_size is None else self.group_size // BLOCK

    @cached_property
    def codes_shape(self) -> tuple[int, ...]:
        return (-(-self.n // PANEL), self.blocks, self.bits, PANEL)

    @cached_property
    def scales_shape(self) -> tuple[int, ...]:
        return (-(-self.n // PANEL), -(-self.blocks // self.group_blocks), 1 + self.zero_point, PANEL)

    def piece(self, n: int, start: int, stop: int) -> tuple["QuantFormat", range, range]:
        """The format of n channels of columns [start, stop), and which blocks and groups of this one it keeps."""
        lead = start % (self.group_size or BLOCK) if start < stop else 0
        piece = replace(self, n=n, k=stop - start, lead=lead)
        block = (start - lead) // BLOCK
        group = block // self.group_blocks
        return piece, range(block, block + piece.blocks), range(group, group + piece.scales_shape[1])

    def check(self, codes: Tensor, scales: Tensor) -> None:
        """Raises unless the kernels can safely read these tensors."""
        if codes.shape != self.codes_shape or codes.dtype != torch.int32 or not codes.is_contiguous():
            raise _damaged("codes", codes, torch.int32, self.codes_shape)
        if scales.shape != self.scales_shape or scales.dtype != torch.int16 or not scales.is_contiguous():
            raise _damaged("scales", scales, torch.int16, self.scales_shape)


def _damaged(name: str, found: Tensor, dtype: torch.dtype, shape: tuple[int, ...]) -> ValueError:
    return ValueError(
        f"the packed {name} are damaged: expected contiguous {dtype} of shape {shape}, "
        f"found {found.dtype} of shape {tuple(found.shape)}"
    )


def check_scales(scales: Tensor) -> None:
    if not scales.is_meta and not scales.view(torch.float16).isfinite().all():
        raise ValueError("the packed scales are damaged: they hold NaN or infinity")


def to_rows(panels: Tensor, n: int) -> Tensor:
    return panels.movedim(-1, 1).flatten(0, 1)[:n].contiguous()


def to_panels(rows: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    if spare := -len(rows) % PANEL:
        rows = torch.cat([rows, rows.new_zeros(spare, *rows.shape[1:])])
    panels = rows.unflatten(0, (len(rows) // PANEL, PANEL)).movedim(1, -1)
    return rows.new_empty(panels.shape, dtype=dtype).copy_(panels)
