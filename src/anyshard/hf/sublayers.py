"""Plans the split of the sublayers that styles describe."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from anyshard._torch import has_gradient_hooks, has_hooks
from anyshard.layout import Ranges, apportion_in_units
from anyshard.layout.heads import Heads, divide_heads
from anyshard.models.families import family_of
from anyshard.models.families.family import AttentionAttributes
from anyshard.models.styles import OUTSIDE, PER_HEAD, ROW, STYLES, ColumnStyle, Scattered, Sliced, Style
from anyshard.models.survey import Survey, parent_of
from anyshard.parallel.tensor import Padded, Split, is_split, require_unmixed_between
from anyshard.quant import BLOCK, is_linear, linear_shape


@dataclass(frozen=True)
class SublayerPlan:
    """How one attention or MLP is split. All names are full ones."""

    name: str
    styles: dict[str, Style]  # of its members
    splits: dict[str, Split]  # of the features of those that have any to divide
    row_layer: str
    heads: list[Heads] | None  # for each rank, if it is attention
    attributes: AttentionAttributes
    is_known: bool = True  # or else a user has described it, whose code may not suit the plan

    @property
    def row_split(self) -> Split:
        return self.splits[self.row_layer]

    @property
    def split_layers(self) -> list[str]:
        return [name for name, style in self.styles.items() if style is ROW or isinstance(style, ColumnStyle)]

    def members_in_region(self, modules: Mapping[str, nn.Module]) -> Iterator[str]:
        """The modules that take or give values of which each rank has its own."""
        for member, style in self.styles.items():
            if member in modules and style is not OUTSIDE and not isinstance(style, Scattered):
                yield from (name for name, _ in modules[member].named_modules(prefix=member))


def plan_named_sublayers(
    model: nn.Module, survey: Survey, shares: Sequence[float], user_styles: Mapping[str, str]
) -> list[SublayerPlan]:
    """Plans the sublayers that a user has described, or raises."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    styles: dict[str, Style] = {}
    for pattern, given in user_styles.items():
        if str(given) not in STYLES:
            raise ValueError(f"its plan gives {pattern} the style {given!r}, which is none of {tuple(STYLES)}")
        if not (matches := _matching(pattern, names)):
            raise ValueError(f"it has no module named {pattern}")
        styles |= dict.fromkeys(matches, STYLES[str(given)])
    if not styles:
        raise ValueError("its plan names none of its layers")
    plans = []
    for name, members in _by_sublayer(styles, names).items():
        # In a user's own module, the parent may also hold what lies outside the sublayer.
        if hasattr(model, "config"):
            _require_styles_for_all(model, name, members)
        plan = _plan_sublayer(model, survey, name, members, family_of(model).attention, shares)
        if len(shares) > 1:
            _check_sequence(model, plan)
        plans.append(replace(plan, is_known=False))
    return plans


def _check_sequence(model: nn.Module, plan: SublayerPlan) -> None:
    """Only a Sequential shows what runs between its layers. In any other module, the first call does."""
    if type(parent := model.get_submodule(plan.name)) is nn.Sequential:
        layers, own = list(parent), [model.get_submodule(name) for name in plan.split_layers]
        *columns, row = sorted(layers.index(layer) for layer in own if layer in layers) or [0]
        if columns:
            between = layers[columns[-1] + 1 : row]
            require_unmixed_between(between, linear_shape(layers[columns[-1]])[0], plan.row_layer)


def plan_known_sublayers(model: nn.Module, survey: Survey, shares: Sequence[float]) -> list[SublayerPlan]:
    """Plans each sublayer of a transformers decoder that its family's styles describe in full."""
    plans: dict[str, SublayerPlan] = {}
    for prefix, decoder in model.named_modules():
        if not isinstance(decoder, PreTrainedModel) or type(decoder.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            continue
        for name, members in _known_styles(decoder, prefix).items():
            with suppress(ValueError):  # its layers are then column-parallel, with gathered outputs
                _require_styles_for_all(model, name, members)
                plan = _plan_sublayer(model, survey, name, members, family_of(decoder).attention, shares)
                if not survey.read_layers.intersection(plan.split_layers):
                    plans[name] = plan
    return list(plans.values())


def _known_styles(decoder: Any, prefix: str) -> dict[str, dict[str, Style]]:
    """The styles of each sublayer's members: those of the family's file, or else those of transformers' `tp_plan`."""
    modules = [name for name, _ in decoder.named_modules(prefix=prefix)]
    parameters = [name for name, _ in decoder.named_parameters(prefix)]
    start = f"{prefix}." if prefix else ""
    tp_plan = decoder.config.base_model_tp_plan or {}  # which a config.json may set
    if not isinstance(tp_plan, Mapping):
        raise ValueError(f"its config's base_model_tp_plan must map names to styles, and not be {tp_plan!r}")
    theirs: dict[str, Style] = {}
    for pattern, given in tp_plan.items():
        # A member that gets no style keeps its whole sublayer from being split by styles.
        if str(given) in STYLES:
            theirs |= dict.fromkeys(_matching(start + pattern, modules), STYLES[given])
        if given == "colwise":
            theirs |= dict.fromkeys(_matching(start + pattern, parameters), Sliced(PER_HEAD))
    ours: dict[str, Style] = {}
    for pattern, style in (family_of(decoder).styles or {}).items():
        ours |= dict.fromkeys(_matching(start + pattern, modules + parameters), style)
    return _by_sublayer(theirs | ours, modules)


def _matching(pattern: str, names: list[str]) -> list[str]:
    """In a pattern, * is one part of a name."""
    matcher = re.compile(re.escape(pattern).replace(r"\*", "[^.]+"))
    return [name for name in names if matcher.fullmatch(name)]


def _by_sublayer(styles: dict[str, Style], modules: list[str]) -> dict[str, dict[str, Style]]:
    """Styled members under one parent form a sublayer. The result is in the order of `modules`."""
    members: dict[str, dict[str, Style]] = defaultdict(dict)
    for name, style in styles.items():
        members[parent_of(name)][name] = style
    return {name: members[name] for name in modules if name in members}


def _require_styles_for_all(model: nn.Module, name: str, styles: dict[str, Style]) -> None:
    inside = tuple(f"{member}." for member in styles)
    for parameter, _ in model.get_submodule(name).named_parameters(name):
        if parameter not in styles and not parameter.startswith(inside):
            raise ValueError(f"its plan does not say how to cut {parameter} as a part of the sublayer {name}")


def _plan_sublayer(
    model: nn.Module,
    survey: Survey,
    name: str,
    styles: dict[str, Style],
    attributes: AttentionAttributes,
    shares: Sequence[float],
) -> SublayerPlan:
    row_layers = [layer for layer, style in styles.items() if style is ROW]
    column_layers = {layer: style for layer, style in styles.items() if isinstance(style, ColumnStyle)}
    if len(row_layers) != 1 or not column_layers:
        raise ValueError(f"{name or 'the top module'} needs column layers and one row layer, not {styles}")
    row = row_layers[0]
    for layer in (row, *column_layers):
        _require_replaceable(model, survey, layer)
    _, inner = linear_shape(model.get_submodule(row))

    heads = _divide_heads(model, name, inner, column_layers, attributes, shares)
    splits = {row: query_split(heads) if heads else split_between_blocks(inner, shares)}
    kv = kv_split(heads) if heads else None
    for member, style in styles.items():
        column_style = style.like if isinstance(style, (Sliced, Scattered)) else style
        if isinstance(column_style, ColumnStyle):
            size = _count_features(model, member)
            if (split := column_style.fitting(size, splits[row], kv)) is None:
                raise ValueError(f"the {size} outputs of {member} do not line up with the {inner} inputs of {row}")
            splits[member] = split
    return SublayerPlan(name, styles, splits, row, heads, attributes)


def _require_replaceable(model: nn.Module, survey: Survey, layer: str) -> None:
    """A layer that returns or takes a part of its features can honour no hook and no tie."""
    module = model.get_submodule(layer)
    if not is_linear(module):
        raise ValueError(
            f"{layer} is a {type(module).__name__}, not a plain linear layer. Merge any adapters first. "
            "If the model is quantized already, load it with from_pretrained instead"
        )
    if is_split(module):
        raise ValueError(f"{layer} is split or quantized already")
    if has_hooks(module) or has_gradient_hooks(module):
        raise ValueError(f"{layer} has hooks, which its split form could not honour")
    for parameter in module.parameters():
        if len(names := survey.names[parameter]) > 1:
            raise ValueError(f"{' and '.join(sorted(map(parent_of, names)))} share a parameter")


def _count_features(model: nn.Module, member: str) -> int:
    found = getattr(model.get_submodule(parent_of(member)), member.rpartition(".")[2])
    if not isinstance(found, nn.Module):
        return len(found)
    return linear_shape(found)[0] if is_linear(found) else len(found.get_parameter("weight"))


def _divide_heads(
    model: nn.Module,
    name: str,
    inner: int,
    column_layers: dict[str, ColumnStyle],
    attributes: AttentionAttributes,
    shares: Sequence[float],
) -> list[Heads] | None:
    """Each rank's heads, or None if the sublayer has none."""
    sublayer = model.get_submodule(name)
    if count := _first_of(sublayer, attributes.head_count):
        return divide_heads(inner // count, count, 1, shares)
    head_dim = _first_of(sublayer, attributes.head_dim)
    if not head_dim:
        if type(sublayer).__module__.startswith("transformers.") and "Attention" in type(sublayer).__name__:
            raise ValueError(f"the size of the heads of {name} is not known")
        return None
    # A layer that reuses another's keys has no column layer to count them by.
    if queries_per_kv := _first_of(sublayer, attributes.queries_per_kv):
        kv_features = inner // queries_per_kv
    else:
        sizes = {layer: _count_features(model, layer) for layer in column_layers}
        kv_features = min(style.kv_features(sizes[layer], inner) for layer, style in column_layers.items())
    if kv_features <= 0 or inner % kv_features or kv_features % head_dim:
        raise ValueError(f"{name}'s layers are fused in an unknown way, or do not hold whole heads")
    return divide_heads(head_dim, inner // head_dim, inner // kv_features, shares)


def _first_of(module: nn.Module, attributes: tuple[str, ...]) -> int | None:
    return next(filter(None, (getattr(module, attribute, None) for attribute in attributes)), None)


def split_between_blocks(size: int, shares: Sequence[float]) -> Split:
    """A quantized layer rounds its input in blocks, so a split that keeps them whole does not change the rounding."""
    return Split.of_sizes(apportion_in_units(size, BLOCK, shares))


def query_split(heads: Sequence[Heads]) -> Split:
    """The split of the query features that these heads amount to."""
    padded = [Padded(each.padded_query, _ranges(each.first, len(each.query))) for each in heads]
    return _split([each.query for each in heads], padded).scaled(heads[0].head_dim)


def kv_split(heads: Sequence[Heads]) -> Split:
    """The split of the key features, and of the value features, that these heads amount to."""
    padded = [Padded(each.padded_kv, _ranges(0, len(each.kv))) for each in heads]
    return _split([each.kv for each in heads], padded).scaled(heads[0].head_dim)


def _split(used: list[range], padded: list[Padded]) -> Split:
    count = max(each.stop for each in used)
    return Split(count, [_ranges(each.start, len(each)) for each in used], padded)


def _ranges(start: int, count: int) -> Ranges:
    return [(start, start + count)] if count else []
