"""Decides which rank holds which features of each layer, from a model's structure alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import nn

from anyshard._torch import has_gradient_hooks, has_own_forward
from anyshard.hf.sublayers import SublayerPlan, plan_known_sublayers, plan_named_sublayers, split_between_blocks
from anyshard.layout import Ranges, apportion
from anyshard.models.experts import ExpertsSpec
from anyshard.models.families import architecture_of
from anyshard.models.survey import LARGE_TABLE, Survey, join, parent_of
from anyshard.parallel.tensor import Split, is_split
from anyshard.quant import PackedModule, QuantFormat, is_transposed, linear_shape
from anyshard.spec.blocks.moe import divide_experts


class LayerSplit(NamedTuple):
    split: Split
    divides_inputs: bool  # as a row layer does; any other divides its outputs, or an embedding its ids


class ExpertsPlan(NamedTuple):
    """Every rank has the same inner features of each expert, so the work is balanced whichever are chosen."""

    spec: ExpertsSpec
    inner: Split


@dataclass(frozen=True)
class ModelPlan:
    """How a model is split. The default splits nothing."""

    sublayers: list[SublayerPlan] = field(default_factory=list)
    experts: dict[str, ExpertsPlan] = field(default_factory=dict)
    # Column-parallel linear layers with a gathered output, and embeddings by rows.
    gathered: dict[str, Split] = field(default_factory=dict)
    embeddings: dict[str, Split] = field(default_factory=dict)
    # Row layers and last stacks that gather their inputs and divide their outputs.
    row_outputs: dict[str, Split] = field(default_factory=dict)

    @cached_property
    def layers(self) -> dict[str, LayerSplit]:
        """Every layer and every stack of experts that is split, by name."""
        layers = {name: LayerSplit(split, False) for name, split in (self.embeddings | self.gathered).items()}
        for each in self.sublayers:
            layers |= {name: LayerSplit(each.splits[name], name == each.row_layer) for name in each.split_layers}
        for name, (spec, inner) in self.experts.items():
            layers[join(name, spec.up.name)] = LayerSplit(spec.up_split(inner), divides_inputs=False)
            layers[join(name, spec.down.name)] = LayerSplit(inner, divides_inputs=True)
        return layers | {name: LayerSplit(split, False) for name, split in self.row_outputs.items()}

    def part_of(self, name: str, outputs: int, inputs: int, rank: int) -> tuple[Ranges, range]:
        """The output channels and the input columns that a rank uses of a linear layer, or of each in a stack."""
        if name not in self.layers:
            return [(0, outputs)], range(inputs)
        used = self.layers[name].split.used[rank]
        if self.layers[name].divides_inputs:
            return [(0, outputs)], range(*used[0]) if used else range(0)
        return used, range(inputs)


def make_plan(model: nn.Module, shares: Sequence[float], user_styles: Mapping[str, str] | None = None) -> ModelPlan:
    """Plans the split of all of a model that can be split, or of just the layers that `user_styles` names."""
    try:
        survey = Survey(model)
        if user_styles is None:
            return _plan_whole_model(model, survey, shares)
        return ModelPlan(plan_named_sublayers(model, survey, shares, user_styles))
    except ValueError as reason:
        raise ValueError(f"{type(model).__name__} cannot be split: {reason}") from None


def plan_for_formats(
    plan: ModelPlan,
    model: nn.Module,
    shares: Sequence[float],
    formats: Mapping[str, QuantFormat],
    is_on_cpu: bool = True,
) -> ModelPlan:
    """Changes a plan so that the row layers which need all their inputs get them.

    Those are the ones whose format says so, and those of the native decoder, which never sums across ranks.
    """
    can_be_native = is_on_cpu and getattr(model, "dtype", None) is torch.float32
    prefixes = tuple(f"{name}." for name, module in model.named_modules() if can_be_native and architecture_of(module))
    outputs = {each.row_layer: linear_shape(model.get_submodule(each.row_layer))[0] for each in plan.sublayers}
    outputs |= {join(name, spec.down.name): spec.down.outputs for name, (spec, _) in plan.experts.items()}
    chosen = [
        name for name in outputs if name in formats and (formats[name].needs_all_inputs or name.startswith(prefixes))
    ]
    return replace(plan, row_outputs={name: split_between_blocks(outputs[name], shares) for name in chosen})


def _require_float(modules: Mapping[str, nn.Module]) -> None:
    for name, module in modules.items():
        if is_split(module) or isinstance(module, PackedModule):
            raise ValueError(f"{name} is split or quantized already. To do both, use from_pretrained(..., bits=...)")


def _can_change(module: nn.Module) -> bool:
    """Whether it can take another `forward` and other parameters, and lose nothing that a user has added."""
    return not has_own_forward(module) and not has_gradient_hooks(module)


def _plan_whole_model(model: nn.Module, survey: Survey, shares: Sequence[float]) -> ModelPlan:
    _require_float(survey.modules)
    sublayers = plan_known_sublayers(model, survey, shares)
    # A layer between column and row layers sees other values on each rank, so it has no whole input to cut by.
    inside = {name for each in sublayers for name in each.members_in_region(survey.modules)}
    loose = _layers_to_gather(model, survey, inside)
    gathered = {name: linear_shape(survey.modules[name])[0] for name in survey.linears if name in loose}
    embeddings = {name: len(survey.modules[name].get_parameter("weight")) for name in loose - gathered.keys()}
    plan = ModelPlan(
        sublayers,
        {
            name: ExpertsPlan(spec, Split.of_sizes(divide_experts(spec.down.inputs, shares)))
            for name, spec in survey.experts.items()
            if _can_change(survey.modules[name])
        },
        {name: Split.of_sizes(apportion(size, shares)) for name, size in gathered.items()},
        {name: Split.of_sizes(apportion(size, shares)) for name, size in sorted(embeddings.items())},
    )
    if not plan.layers:
        raise ValueError("it has no linear layer, embedding or experts whose work could be divided")
    return plan


def _layers_to_gather(model: nn.Module, survey: Survey, inside: set[str]) -> set[str]:
    """The linear layers and embeddings to split with a gathered output. Tied ones are all split, or none is."""
    modules = survey.modules
    able = {
        modules[name]: name
        for name in (*survey.linears, *survey.embeddings)
        if name not in inside and survey.names_of_weight(name) and _can_change(modules[name])
    }
    vocabulary_sizes = {len(modules[name].get_parameter("weight")) for name in survey.vocabulary & {*able.values()}}

    def is_worth_it(layer: nn.Module) -> bool:
        weight = layer.get_parameter("weight")
        if not isinstance(layer, nn.Embedding):
            return linear_shape(layer)[0] > 1
        # A small table, such as one of positions, is not worth a collective.
        return not survey.vocabulary or len(weight) in vocabulary_sizes or weight.numel() >= LARGE_TABLE

    chosen = set()
    for name in able.values():
        owners = [model.get_submodule(parent_of(each)) for each in survey.names_of_weight(name)]
        are_alike = len({is_transposed(owner) for owner in owners}) == 1
        if are_alike and all(owner in able for owner in owners) and any(map(is_worth_it, owners)):
            chosen.add(name)
    return chosen
