"""Decides which rank holds which features of each layer, from a model's structure alone."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

from torch import nn

from anyshard._torch import has_hooks
from anyshard.layout import Ranges, apportion
from anyshard.models.families import family_of
from anyshard.models.heads import Heads, divide_heads, kv_split, query_split
from anyshard.models.styles import REPLICATED, ROW, STYLES, ColumnStyle, Style
from anyshard.parallel.tensor import Split, is_split
from anyshard.quant import BLOCK, is_linear, is_plain_embedding, linear_shape


@dataclass(frozen=True)
class SublayerPlan:
    """How one attention or MLP is split. All names are full ones."""

    name: str
    column_splits: dict[str, Split]
    row_layer: str
    row_split: Split
    replicated: list[str]
    heads: list[Heads] | None  # for each rank, if it is attention

    @property
    def split_layers(self) -> list[str]:
        return [*self.column_splits, self.row_layer]


class LayerSplit(NamedTuple):
    split: Split
    divides_inputs: bool  # as a row layer does; any other divides its outputs, or an embedding its ids


@dataclass(frozen=True)
class ModelPlan:
    """How a model is split. The default splits nothing."""

    sublayers: list[SublayerPlan] = field(default_factory=list)
    embedding: str | None = None
    output_layer: str | None = None
    vocabulary: dict[str, Split] = field(default_factory=dict)  # for those two

    @cached_property
    def layers(self) -> dict[str, LayerSplit]:
        """Every layer that is split, by name."""
        layers = {name: LayerSplit(split, divides_inputs=False) for name, split in self.vocabulary.items()}
        for sublayer in self.sublayers:
            layers |= {name: LayerSplit(split, divides_inputs=False) for name, split in sublayer.column_splits.items()}
            layers[sublayer.row_layer] = LayerSplit(sublayer.row_split, divides_inputs=True)
        return layers

    def part_of(self, name: str, linear: nn.Module, rank: int) -> tuple[Ranges, range]:
        """The output channels and the input columns of a linear layer that a rank uses."""
        outputs, inputs = linear_shape(linear)
        if name not in self.layers:
            return [(0, outputs)], range(inputs)
        used = self.layers[name].split.used[rank]
        if self.layers[name].divides_inputs:
            return [(0, outputs)], range(*used[0]) if used else range(0)
        return used, range(inputs)


def make_plan(model: nn.Module, shares: Sequence[float], user_styles: Mapping[str, str] | None = None) -> ModelPlan:
    """Plans the split of a transformers model, or of just the layers that `user_styles` names in any module."""
    try:
        if user_styles is None:
            sublayers = _plan_sublayers(model, _own_styles(model), shares, must_all_match=False)
            _check_coverage(model, sublayers)
            plan = _with_vocabulary(model, sublayers, shares)
        else:
            plan = ModelPlan(_plan_sublayers(model, user_styles, shares, must_all_match=True))
        _check_replaceable(model, plan)
    except ValueError as reason:
        raise ValueError(f"{type(model).__name__} cannot be split: {reason}") from None
    return plan


def _own_styles(model: nn.Module) -> dict[str, Style | str]:
    styles = family_of(model).styles or getattr(getattr(model, "config", None), "base_model_tp_plan", None)
    if not styles:
        raise ValueError("it has no tensor-parallel plan")
    prefix = "" if model.base_model is model else f"{model.base_model_prefix}."
    # The embedding is planned with the rest of the vocabulary.
    return {prefix + pattern: style for pattern, style in styles.items() if style != "embedding_rowwise"}


def _plan_sublayers(
    model: nn.Module, styles: Mapping[str, Style | str], shares: Sequence[float], must_all_match: bool
) -> list[SublayerPlan]:
    """Styled layers under one parent form a sublayer. In a pattern, * is one part of a name."""
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    by_parent: dict[str, dict[str, Style]] = defaultdict(dict)
    for pattern, given in styles.items():
        style = given if isinstance(given, Style) else STYLES.get(str(given))
        if style is None:
            raise ValueError(f"its plan gives {pattern} the style {given!r}, which is none of {tuple(STYLES)}")
        matcher = re.compile(re.escape(pattern).replace(r"\*", "[^.]+"))
        matches = [name for name in names if matcher.fullmatch(name)]
        if must_all_match and not matches:
            raise ValueError(f"it has no module named {pattern}")
        for name in matches:
            by_parent[_parent(name)][name] = style
    if not by_parent:
        raise ValueError("its plan names none of its layers")
    return [_plan_sublayer(model, name, by_parent[name], shares) for name in names if name in by_parent]


def _plan_sublayer(model: nn.Module, name: str, styles: dict[str, Style], shares: Sequence[float]) -> SublayerPlan:
    row_layers = [layer for layer, style in styles.items() if style is ROW]
    column_layers = {layer: style for layer, style in styles.items() if isinstance(style, ColumnStyle)}
    if len(row_layers) != 1 or not column_layers:
        raise ValueError(f"{name or 'the top module'} needs column layers and one row layer, not {styles}")
    row = row_layers[0]
    _check_sublayer(model, name, [row, *column_layers], styles)
    _, inner = linear_shape(model.get_submodule(row))
    outputs = {layer: linear_shape(model.get_submodule(layer))[0] for layer in column_layers}

    heads, kv = None, None
    if head_dim := _head_dim(model, name):
        kv_features = min(style.kv_features(outputs[layer], inner) for layer, style in column_layers.items())
        if kv_features <= 0 or inner % kv_features or kv_features % head_dim:
            raise ValueError(f"{name}'s layers are fused in an unknown way, or do not hold whole heads")
        heads = divide_heads(head_dim, inner // head_dim, inner // kv_features, shares)
        row_split, kv = query_split(heads), kv_split(heads)
    else:
        row_split = _split_between_blocks(inner, shares)

    column_splits = {}
    for layer, style in column_layers.items():
        fitting = [split for split in style.candidates(row_split, kv) if split.size == outputs[layer]]
        if not fitting:
            raise ValueError(f"the {outputs[layer]} outputs of {layer} do not line up with the {inner} inputs of {row}")
        column_splits[layer] = fitting[0]
    replicated = [layer for layer, style in styles.items() if style is REPLICATED]
    return SublayerPlan(name, column_splits, row, row_split, replicated, heads)


def _check_sublayer(model: nn.Module, name: str, linears: list[str], styles: dict[str, Style]) -> None:
    for layer in linears:
        module = model.get_submodule(layer)
        if is_split(module):
            raise ValueError(f"{layer} is split or quantized already")
        if not is_linear(module):
            raise ValueError(
                f"{layer} is a {type(module).__name__}, not a plain linear layer. Merge any adapters first. "
                "If the model is quantized already, load it with from_pretrained instead"
            )
    # In a user's own module, the parent may also hold what lies outside the sublayer.
    if hasattr(model, "config"):
        for parameter, _ in model.get_submodule(name).named_parameters(name):
            if _parent(parameter) not in styles:
                raise ValueError(f"its plan does not say how to cut {parameter} as a part of the sublayer {name}")


def _head_dim(model: nn.Module, name: str) -> int | None:
    sizes = (getattr(model.get_submodule(name), attribute, None) for attribute in family_of(model).attention.head_dim)
    return next((size for size in sizes if size), None)


def _split_between_blocks(size: int, shares: Sequence[float]) -> Split:
    """A quantized layer rounds its input in blocks, so a split that keeps them whole does not change the rounding."""
    blocks = apportion(math.ceil(size / BLOCK), shares)
    edges = [0, *(min(size, count * BLOCK) for count in accumulate(blocks))]
    return Split.of_sizes([stop - start for start, stop in pairwise(edges)])


def _check_coverage(model: nn.Module, sublayers: list[SublayerPlan]) -> None:
    """Refuses a matrix in a decoder layer that the plan leaves out, such as an expert: all ranks would hold it."""
    styled = {name for sublayer in sublayers for name in (*sublayer.split_layers, *sublayer.replicated)}
    stacks = tuple({re.split(r"(?<=\.)\d+", sublayer.name)[0] for sublayer in sublayers})  # such as "model.layers."
    for name, parameter in model.named_parameters():
        if parameter.ndim > 1 and name.startswith(stacks) and _parent(name) not in styled:
            raise ValueError(f"its plan does not say how to cut {name}")


def _with_vocabulary(model: Any, sublayers: list[SublayerPlan], shares: Sequence[float]) -> ModelPlan:
    names = {module: name for name, module in model.named_modules()}
    embedding, output_layer = model.get_input_embeddings(), model.get_output_embeddings()
    if not is_plain_embedding(embedding) or (output_layer is not None and not is_linear(output_layer)):
        raise ValueError(
            f"its {type(embedding).__name__} or {type(output_layer).__name__} is not of a kind that is known"
        )
    vocabulary = {
        names[module]: Split.of_sizes(apportion(len(module.weight), shares))
        for module in (embedding, output_layer)
        if module is not None
    }
    return ModelPlan(sublayers, names[embedding], names.get(output_layer), vocabulary)


def _check_replaceable(model: nn.Module, plan: ModelPlan) -> None:
    """A split layer can honour no hook, and no tie but that of the vocabulary."""
    if hooked := sorted(name for name in plan.layers if has_hooks(model.get_submodule(name))):
        raise ValueError(f"{hooked[0]} has hooks, which its split form could not honour")
    owners = defaultdict(set)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners[parameter].add(_parent(name))
    for names in owners.values():
        if len(names) > 1 and names & plan.layers.keys() and names != plan.vocabulary.keys():
            raise ValueError(f"{' and '.join(sorted(names))} share a parameter")


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
