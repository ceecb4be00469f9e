"""What a kernel must know of a format as it is compiled."""

from dataclasses import dataclass
from typing import Any

from anyshard.spec.quant_format import HALF_BLOCK, QuantFormat
from anyshard.spec.schemes import TRELLIS

_MOST_BLOCKS = 1 << 30  # so that one kernel serves one group in each channel, of any length


@dataclass(frozen=True)
class Form:
    bits: int
    level_bits: int
    table: int  # a byte for each level, the first lowest, or 0 if the codes are their own
    is_trellis: bool
    is_wide: bool
    zero: float | None  # None if each group has a zero point or a minimum
    group_blocks: int
    group_fields: int  # of 16 bits, for each channel
    spans: int  # in a block
    factor_bits: int  # 0 if its scales have one level
    run: int  # the neighbouring columns that a thread of a tensor core holds: 2 or 4


def format_arguments(quant_format: QuantFormat, run: int = 2) -> dict[str, Any]:
    """The arguments that describe a format to the kernels that call `load_tile`."""
    spans = 2 if quant_format.span == HALF_BLOCK else 1
    form = Form(
        bits=quant_format.bits,
        level_bits=quant_format.level_bits,
        table=int.from_bytes(bytes(quant_format.table), "little"),
        is_trellis=quant_format.scheme == TRELLIS,
        is_wide=quant_format.is_wide,
        zero=None if quant_format.zero_point else quant_format.shared_zero,
        group_blocks=min(quant_format.group_blocks, _MOST_BLOCKS) if quant_format.group_size else _MOST_BLOCKS,
        group_fields=quant_format.scales_shape[2] * (1 if quant_format.has_factors else spans),
        spans=spans,
        factor_bits=quant_format.factor_bits if quant_format.has_factors else 0,
        run=run,
    )
    return {"n": quant_format.n, "blocks": quant_format.blocks, "FORM": form}
