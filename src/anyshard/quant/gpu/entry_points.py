"""The product of rows and a packed weight, and the grouped product of a stack, in two launches each."""

from functools import lru_cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from anyshard.quant.format import PackedWeight
from anyshard.quant.gpu import tiling
from anyshard.quant.gpu.activations import round_rows, workspace_floats
from anyshard.quant.gpu.forms import format_arguments
from anyshard.quant.gpu.launching import Launch, readable
from anyshard.quant.gpu.matmul import multiply_expert_tiles, multiply_tiles
from anyshard.spec.quant_format import QuantFormat


class _Plan(NamedTuple):
    workspace_floats: int
    round_rows: Launch
    multiply: Launch


def multiply(x: Tensor, weight: PackedWeight, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias`, in the dtype of `x`. The arguments have been checked, and none is empty."""
    quant_format, device = weight.format, x.device
    rows = x.numel() // quant_format.k
    plan = _plan(quant_format, rows, rows, 0, device, x.dtype, None if bias is None else bias.dtype)
    workspace = torch.empty(plan.workspace_floats, dtype=torch.float32, device=device)
    plan.round_rows(readable(x), readable(weight.column_scales), readable(weight.column_order), None, None, workspace)
    out = x.new_empty((*x.shape[:-1], quant_format.n))
    plan.multiply(workspace, readable(weight.codes), readable(weight.scales), readable(bias), out)
    return out


def multiply_grouped(x: Tensor, weights: PackedWeight, rows: Tensor, experts: Tensor) -> Tensor:
    """Row `i` is `x[rows[i]]` times the weight of `experts[i]`, in float32, or NaN if either is out of range."""
    quant_format, device, chosen = weights.format, x.device, readable(experts)
    plan = _plan(quant_format, x.numel() // quant_format.k, len(rows), len(weights.codes), device, x.dtype, None)
    workspace = torch.empty(plan.workspace_floats, dtype=torch.float32, device=device)
    plan.round_rows(
        readable(x), readable(weights.column_scales), readable(weights.column_order), readable(rows), chosen, workspace
    )
    out = workspace.new_empty((len(rows), quant_format.n))
    plan.multiply(workspace, readable(weights.codes), readable(weights.scales), chosen, out)
    return out


@lru_cache(maxsize=4096)
def _plan(quant_format: QuantFormat, x_rows: int, rows: int, experts: int, device: torch.device, *dtypes: Any) -> _Plan:
    """`experts` is 0 for a single weight. The dtypes only keep the launches of different tensors apart."""
    gpu = tiling.gpu_of(device)
    tile = tiling.choose_tiling(quant_format, triton.cdiv(rows, experts or 1), gpu)
    tiles = triton.cdiv(rows, tile.rows) * triton.cdiv(quant_format.n, tile.channels)
    splits = 1 if experts else tile.splits
    sizes = {"rows": rows, "tiles": tiles}
    arguments = sizes | format_arguments(quant_format, 2 if gpu.capability == 9 else 4)
    arguments |= {"num_warps": tile.warps, "num_stages": tile.stages}
    arguments |= {"ROWS": tile.rows, "CHANNELS": tile.channels}
    if experts:
        runs = min(rows, tile.rows, triton.cdiv(tile.rows * experts, rows) + 1)  # that a tile is likely to have
        product = Launch(multiply_expert_tiles, (tiles, runs), expert_count=experts, **arguments)
    else:
        product = Launch(multiply_tiles, (tiles, splits), SPLITS=splits, **arguments)
    rounding = Launch(
        round_rows,
        (rows, 1),
        **sizes,
        x_rows=x_rows,
        expert_count=experts,
        k=quant_format.k,
        lead=quant_format.lead,
        blocks=quant_format.blocks,
        FORM=arguments["FORM"],
        GROUPS=64,
        num_warps=8,
        num_stages=1,
    )
    sums = tiles * splits * tile.rows * tile.channels if splits > 1 else 0
    return _Plan(workspace_floats(rows, quant_format.blocks, tiles, sums), rounding, product)
