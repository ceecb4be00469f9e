"""What each rank of a split model would hold, for people to read."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import nn

from anyshard.layout import check_shares, total
from anyshard.models.io.folder import ModelFolder
from anyshard.models.io.opening import skeleton_of
from anyshard.models.io.sources import find_source
from anyshard.models.plan import ModelPlan, make_plan
from anyshard.quant import QuantFormat, is_linear, linear_shape


@dataclass(frozen=True)
class RankSummary:
    """Heads and columns are those of the first layer. The bytes are those of all weights."""

    heads: int
    kv_heads: int
    mlp_columns: int
    vocabulary: int
    nbytes: int


def summarize(
    folder: ModelFolder,
    shares: Sequence[float],
    bits: int | None,
    group_size: int | None,
    dtype: str,
    *,
    reads_weights: bool,
) -> list[RankSummary]:
    """A summary for each rank, from the model's config. With `reads_weights`, those may be opened for their dtype."""
    model = skeleton_of(folder, dtype, reads_weights=reads_weights)
    quant_format = find_source(folder).format_for(bits, group_size)
    plan = make_plan(model, check_shares(shares, len(shares)))
    return [_summarize_rank(model, plan, rank, quant_format) for rank in range(len(shares))]


def _summarize_rank(model: nn.Module, plan: ModelPlan, rank: int, quant_format: QuantFormat | None) -> RankSummary:
    heads = next((each.heads[rank] for each in plan.sublayers if each.heads), None)
    mlp = next((each for each in plan.sublayers if not each.heads), None)
    return RankSummary(
        heads=len(heads.query) if heads else 0,
        kv_heads=len(heads.kv) if heads else 0,
        mlp_columns=total(mlp.row_split.used[rank]) if mlp else 0,
        vocabulary=total(plan.vocabulary[plan.embedding].used[rank]) if plan.embedding else 0,
        nbytes=_weight_bytes(model, plan, rank, quant_format),
    )


def _weight_bytes(model: nn.Module, plan: ModelPlan, rank: int, quant_format: QuantFormat | None) -> int:
    # By parameter, so that a tied one counts once, and as packed if one of its layers is quantized.
    as_floats, as_packed = {}, {}
    for name, module in model.named_modules():
        layer = plan.layers.get(name)
        for key, parameter in module.named_parameters(recurse=False):
            if layer is None or layer.split.runs is None or (layer.divides_inputs and key == "bias"):
                as_floats[parameter] = parameter.nbytes
            else:
                as_floats[parameter] = parameter.nbytes * total(layer.split.used[rank]) // layer.split.size
        if quant_format and is_linear(module):
            rows, columns = plan.part_of(name, module, rank)
            part = quant_format.sized(*linear_shape(module)).part(total(rows), columns)
            as_packed[module.get_parameter("weight")] = part.nbytes
    return sum((as_floats | as_packed).values())
