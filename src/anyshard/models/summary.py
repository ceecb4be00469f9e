"""What a plan gives each rank, for people to read."""

from dataclasses import dataclass, replace
from math import prod

from torch import nn

from anyshard.layout import total
from anyshard.models.planner import Plan
from anyshard.quant import QuantFormat, is_linear, linear_shape


@dataclass(frozen=True)
class Holding:
    heads: int
    kv_heads: int
    mlp_columns: int
    vocabulary: int
    nbytes: int


def holding(skeleton: nn.Module, plan: Plan, rank: int, quant_format: QuantFormat | None) -> Holding:
    """Heads and columns are those of the first layer. The bytes are those of all weights."""
    heads = next((block.heads[rank] for block in plan.blocks if block.heads), None)
    columns = next((total(block.row_split.used[rank]) for block in plan.blocks if not block.heads), 0)
    return Holding(
        len(heads.query) if heads else 0,
        len(heads.kv) if heads else 0,
        columns,
        total(plan.vocabulary[plan.embedding].used[rank]) if plan.embedding else 0,
        _weight_bytes(skeleton, plan, rank, quant_format),
    )


def _weight_bytes(skeleton: nn.Module, plan: Plan, rank: int, quant_format: QuantFormat | None) -> int:
    rows = {block.row: block.row_split for block in plan.blocks}
    splits = plan.vocabulary | rows | {name: split for block in plan.blocks for name, split in block.columns.items()}
    floats, packed = {}, {}
    for name, module in skeleton.named_modules():
        split = splits.get(name)
        for key, parameter in module.named_parameters(recurse=False):
            is_cut = split is not None and split.runs is not None and not (name in rows and key == "bias")
            floats[parameter] = (
                parameter.nbytes * total(split.used[rank]) // split.size if split and is_cut else parameter.nbytes
            )
        if quant_format and is_linear(module):
            n, k = linear_shape(module)
            used = split.used[rank] if split else [(0, n)]
            start, stop = (used or [(0, 0)])[0] if name in rows else (0, k)
            piece = replace(quant_format, n=n, k=k).piece(n if name in rows else total(used), start, stop)[0]
            packed[module.weight] = 4 * prod(piece.codes_shape) + 2 * prod(piece.scales_shape)
    return sum((floats | packed).values())
