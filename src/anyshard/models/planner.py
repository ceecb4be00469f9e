"""Decides who holds what, from a model's structure alone."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

from torch import nn

from anyshard._torch import has_hooks
from anyshard.layout import apportion
from anyshard.models.families import COLUMN, FUSED_PAIR, FUSED_QKV, ROW, STYLES, SUMMED, styles_of
from anyshard.parallel import Split
from anyshard.quant import BLOCK, is_linear, is_plain_embedding, linear_shape


@dataclass(frozen=True)
class Heads:
    """One rank's attention heads.

    Attention code expects equal groups of query heads, and a cache needs a head to count tokens by. So the
    rank runs `group` query heads for each KV head, at least one, and those that are not its own are blank.
    """

    query: range
    kv: range
    group: int
    first: int  # the place of its first real query head

    @property
    def kv_seen(self) -> int:
        return max(len(self.kv), 1)


def _heads(query: range, per_kv: int) -> Heads:
    if not query:
        return Heads(query, range(0), 1, 0)
    kv = range(query.start // per_kv, query[-1] // per_kv + 1)
    counts = [min(query.stop, (head + 1) * per_kv) - max(query.start, head * per_kv) for head in kv]
    return Heads(query, kv, max(counts), max(counts) - counts[0])


@dataclass
class BlockPlan:
    name: str
    columns: dict[str, Split]
    row: str
    row_split: Split
    summed: list[str]
    heads: list[Heads] | None = None


@dataclass
class Plan:
    blocks: list[BlockPlan] = field(default_factory=list)
    embedding: str | None = None
    head: str | None = None
    vocabulary: dict[str, Split] = field(default_factory=dict)


def make_plan(model: nn.Module, shares: Sequence[float], styles: Mapping[str, str] | None = None) -> Plan:
    try:
        styled = _styled(model, styles_of(model) if styles is None else styles, every=styles is not None)
        plan = Plan([_plan_block(model, name, parts, shares) for name, parts in styled.items()])
        if styles is None:
            _check_coverage(model, plan)
            _plan_vocabulary(model, plan, shares)
        _check_replaceable(model, plan)
    except ValueError as reason:
        raise ValueError(f"{type(model).__name__} cannot be split: {reason}") from None
    return plan


def _styled(model: nn.Module, styles: Mapping[str, str], every: bool) -> dict[str, dict[str, str]]:
    """For each block, the styles of its layers."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    blocks: dict[str, dict[str, str]] = defaultdict(dict)
    for pattern, style in styles.items():
        matcher = re.compile(re.escape(pattern).replace(r"\*", "[^.]+"))
        found = [name for name in names if matcher.fullmatch(name)]
        if style not in STYLES:
            raise ValueError(f"its plan gives {pattern} the style {style!r}, which is none of {STYLES}")
        if every and not found:
            raise ValueError(f"it has no module named {pattern}")
        for name in found:
            blocks[name.rpartition(".")[0]][name] = style
    if not blocks:
        raise ValueError("its plan names none of its layers")
    return {name: blocks[name] for name in names if name in blocks}


def _plan_block(model: nn.Module, name: str, styles: dict[str, str], shares: Sequence[float]) -> BlockPlan:
    block = model.get_submodule(name)
    rows = [part for part, style in styles.items() if style == ROW]
    summed = [part for part, style in styles.items() if style == SUMMED]
    columns = [part for part in styles if part not in (*rows, *summed)]
    if len(rows) != 1 or not columns:
        raise ValueError(f"{name or 'the top module'} needs column layers and one row layer, not {styles}")
    for part in (*rows, *columns):
        if not is_linear(layer := model.get_submodule(part)):
            raise ValueError(
                f"{part} is a {type(layer).__name__}, not a plain linear layer. Merge any adapters first. "
                "If the model is split or quantized already, load it with from_pretrained instead"
            )
    if hasattr(model, "config"):  # a user's own plan may leave out what lies outside the block
        for part, _ in block.named_parameters(name):
            if part.rpartition(".")[0] not in styles:
                raise ValueError(f"its plan does not say how to cut {part}")
    inner = linear_shape(model.get_submodule(rows[0]))[1]
    outputs = {part: linear_shape(model.get_submodule(part))[0] for part in columns}
    heads = None
    if width := getattr(block, "head_dim", None) or getattr(block, "head_size", None):
        kv = min((size - inner) // 2 if styles[part] == FUSED_QKV else size for part, size in outputs.items())
        if kv <= 0 or inner % kv or kv % width:
            raise ValueError(f"{name}'s layers are fused in an unknown way, or do not hold whole heads")
        counts = apportion(inner // width, shares)
        heads = [_heads(range(*edges), inner // kv) for edges in pairwise([0, *accumulate(counts)])]
        seen = [(each.kv_seen * each.group, each.first) for each in heads]
        split = Split.of_units(inner // width, width, [each.query for each in heads], seen)
        keys = Split.of_units(kv // width, width, [each.kv for each in heads], [(h.kv_seen, 0) for h in heads])
        options = {COLUMN: [split, keys], FUSED_QKV: [split + keys + keys]}
    else:
        split = Split.of_sizes(_in_blocks(inner, shares))
        options = {COLUMN: [split], FUSED_PAIR: [split + split]}
    splits = {}
    for part, size in outputs.items():
        if not (fitting := [option for option in options.get(styles[part], []) if option.size == size]):
            raise ValueError(f"the {size} outputs of {part} do not line up with the {inner} inputs of {rows[0]}")
        splits[part] = fitting[0]
    return BlockPlan(name, splits, rows[0], split, summed, heads)


def _in_blocks(size: int, shares: Sequence[float]) -> list[int]:
    """Cuts between the blocks in which a quantized layer rounds its input, so that no cut changes them."""
    edges = [min(size, blocks * BLOCK) for blocks in accumulate(apportion(-(-size // BLOCK), shares))]
    return [stop - start for start, stop in pairwise([0, *edges])]


def _check_coverage(model: nn.Module, plan: Plan) -> None:
    """A matrix in a decoder layer that the plan leaves out, such as an expert, would be whole on every rank."""
    cut = {name for block in plan.blocks for name in (*block.columns, block.row, *block.summed)}
    stacks = tuple({re.split(r"(?<=\.)\d+", block.name)[0] for block in plan.blocks})
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and name.startswith(stacks) and name.rpartition(".")[0] not in cut:
            raise ValueError(f"its plan does not say how to cut {name}")


def _plan_vocabulary(model: Any, plan: Plan, shares: Sequence[float]) -> None:
    names = {module: name for name, module in model.named_modules()}
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not is_plain_embedding(embedding) or (head is not None and not is_linear(head)):
        raise ValueError(f"its {type(embedding).__name__} or {type(head).__name__} is not of a kind that is known")
    plan.embedding, plan.head = names[embedding], names.get(head)
    for name in filter(None, (plan.embedding, plan.head)):
        plan.vocabulary[name] = Split.of_sizes(apportion(len(model.get_submodule(name).weight), shares))


def _check_replaceable(model: nn.Module, plan: Plan) -> None:
    cut = {name for block in plan.blocks for name in (*block.columns, block.row)} | plan.vocabulary.keys()
    if hooked := sorted(name for name in cut if has_hooks(model.get_submodule(name))):
        raise ValueError(f"{hooked[0]} has hooks, which its split form could not honour")
    owners = defaultdict(set)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[parameter].add(name.rpartition(".")[0])
    for names in owners.values():
        if len(names) > 1 and names & cut and names != plan.vocabulary.keys():
            raise ValueError(f"{' and '.join(sorted(names))} share a parameter")
