"""What each rank of a split model would hold, and how each block is split, for people to read."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from anyshard.convert.opened_model import Outline
from anyshard.hf.pipeline.stages import absent_modules, count_layers
from anyshard.hf.tp_plan import ModelPlan, make_plan, plan_for_formats
from anyshard.layout import check_shares, total
from anyshard.models.inventory import Weight, list_weights
from anyshard.models.survey import Survey, join, parent_of
from anyshard.planning.sizes import RankSummary

STYLE, GATHERED, WHOLE = "style", "gathered", "whole"


class Block(NamedTuple):
    """The same weight of all the layers that have it."""

    name: str
    way: str  # one of STYLE, GATHERED and WHOLE
    detail: str
    bits: int | None  # None for floats


class Summary(NamedTuple):
    ranks: list[RankSummary]
    blocks: dict[Block, int]  # with the bytes of each
    is_plain: bool  # whether it has only the vocabulary, and attention and MLPs that styles split


def summarize(outline: Outline, shares: Sequence[float], layers: range | None = None) -> Summary:
    """Of the whole model, or of the stage that has these layers."""
    model, formats = outline
    plan, survey = make_plan(model, check_shares(shares, len(shares))), Survey(model)
    plan = plan_for_formats(plan, model, shares, formats)
    weights = list_weights(model, formats)
    if layers is None:
        layers = range(count_layers(model))
    else:
        absent = tuple(f"{name}." for name in absent_modules(model, layers))
        weights = [each for each in weights if not each.name.startswith(absent)]
    blocks: Counter[Block] = Counter()
    for weight in sorted(weights, key=lambda each: each.parameter.ndim < 2):
        blocks[_block_of(weight, plan, survey)] += weight.nbytes
    styled = {name for sublayer in plan.sublayers for name in sublayer.split_layers}
    owners = {parent_of(each.name) for each in weights if each.parameter.ndim > 1} - styled - survey.vocabulary
    ranks = [_summarize_rank(weights, plan, survey, layers, rank) for rank in range(len(shares))]
    return Summary(ranks, blocks, is_plain=all(map(survey.is_usual_table, owners)))


def _layer_of(weight: Weight, plan: ModelPlan) -> str | None:
    """The name of the split layer or stack that a parameter belongs to, unless the parameter stays whole."""
    owner, _, member = weight.name.rpartition(".")
    is_bias = member.endswith("bias")
    layer = join(owner, member.removesuffix("_bias")) if owner in plan.experts else owner
    if layer not in plan.layers or (is_bias and (plan.layers[layer].divides_inputs or layer in plan.row_outputs)):
        return None
    return layer


def _block_of(weight: Weight, plan: ModelPlan, survey: Survey) -> Block:
    layer, bits = _layer_of(weight, plan), weight.quant_format.bits if weight.quant_format else None
    if weight.parameter.ndim < 2:
        return Block("norms, biases and other vectors", WHOLE, "but for the biases of divided outputs", None)
    if layer is None:
        return Block(weight.block, WHOLE, survey.reason_for(weight.name), bits)
    if layer in plan.embeddings:
        return Block(weight.block, GATHERED, "by rows", bits)
    if layer in plan.gathered:
        return Block(weight.block, GATHERED, "by output channels", bits)
    if layer in plan.row_outputs:
        return Block(weight.block, STYLE, "by output channels", bits)
    if parent_of(layer) in plan.experts:
        return Block(weight.block, STYLE, "by the columns of each expert", bits)
    has_heads = any(each.heads for each in plan.sublayers if each.name == parent_of(layer))
    return Block(weight.block, STYLE, "by heads" if has_heads else "by columns", bits)


def _summarize_rank(weights: list[Weight], plan: ModelPlan, survey: Survey, layers: range, rank: int) -> RankSummary:
    heads = next((each.heads[rank] for each in plan.sublayers if each.heads), None)
    mlps = [each.inner for each in plan.experts.values()]
    mlps += [each.row_split for each in plan.sublayers if not each.heads]
    vocabulary = next((split for name, split in plan.embeddings.items() if name in survey.vocabulary), None)
    return RankSummary(
        first_layer=layers.start,
        layers=len(layers),
        heads=len(heads.query) if heads else 0,
        kv_heads=len(heads.kv) if heads else 0,
        mlp_columns=total(mlps[0].used[rank]) if mlps else 0,
        vocabulary=total(vocabulary.used[rank]) if vocabulary and layers.start == 0 else 0,
        weight_bytes=sum(_bytes_on(rank, weight, plan) for weight in weights),
    )


def _bytes_on(rank: int, weight: Weight, plan: ModelPlan) -> int:
    layer = _layer_of(weight, plan)
    if layer is None:
        return weight.nbytes
    if whole := weight.quant_format:
        rows, columns = plan.part_of(layer, whole.n, whole.k, rank)
        return weight.experts * whole.part(total(rows), columns).nbytes
    split = plan.layers[layer].split
    return weight.nbytes if split.runs is None else weight.nbytes * total(split.used[rank]) // split.size
