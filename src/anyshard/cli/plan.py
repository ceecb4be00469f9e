"""anyshard plan"""

from typing import Any

from anyshard.cli import display, options
from anyshard.layout import check_shares


def plan(
    model: options.Model,
    ranks: options.Ranks = None,
    shares: options.Shares = None,
    bits: options.Bits = None,
    group_size: options.GroupSize = 32,
    dtype: options.Dtype = "float32",
) -> None:
    """Show what each rank would hold, from the model's config alone."""
    display.print_holdings(
        display.console(), holdings(model, options.parse_shares(shares, ranks), bits, group_size, dtype)
    )


def holdings(model: str, shares: list[float], bits: int | None, group_size: int, dtype: str) -> list[Any]:
    from anyshard.models.folders import Folder
    from anyshard.models.loading import skeleton
    from anyshard.models.planner import make_plan
    from anyshard.models.summary import holding

    empty = skeleton(folder := Folder(model), dtype)
    quant_format = folder.format_for(bits, group_size)
    planned = make_plan(empty, check_shares(shares, len(shares)))
    return [holding(empty, planned, rank, quant_format) for rank in range(len(shares))]
