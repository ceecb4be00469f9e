"""Splits the layers that a plan names, and guards the sublayers that they form."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from typing import cast

from torch import Tensor, nn

from anyshard.convert.formats.reader import WeightReader
from anyshard.distributed import MeshContext
from anyshard.hf.sublayers import SublayerPlan, query_split
from anyshard.hf.tp_plan import ExpertsPlan, ModelPlan
from anyshard.layout import ResolvedShard, local_shape
from anyshard.models.moe_forward import GatheringExpertsForward, SplitExpertsForward
from anyshard.models.styles import OUTSIDE, REPLICATED, ColumnStyle, Scattered, Sliced
from anyshard.models.survey import join
from anyshard.parallel.tensor import (
    Calls,
    ColumnForward,
    EmbeddingForward,
    GatheringForward,
    GatheringRowForward,
    InnerSplits,
    LayerGuard,
    Region,
    RegionGuard,
    RowForward,
    Split,
    SplitForward,
    install_kernel,
    scatter_output,
    slice_parameters,
    sum_gradients,
)
from anyshard.quant import AbsentWeight, is_transposed
from anyshard.tensor import sharded_like, wrap_local


def split_layers(
    model: nn.Module, calls: Calls, weights: WeightReader | None, plan: ModelPlan, quantized: Mapping[str, nn.Module]
) -> None:
    """Gives each layer of the plan its part in `quantized`, or else this rank's floats. It does not communicate.

    Without `weights`, the floats stay on the meta device.
    """
    splitter = _Splitter(model, calls, weights, quantized)
    for sublayer in plan.sublayers:
        heads = query_split([replace(each, head_dim=1) for each in sublayer.heads]) if sublayer.heads else None
        region = Region(calls, sublayer.row_layer, InnerSplits(sublayer.row_split, heads), sublayer.is_known)
        for name, style in sublayer.styles.items():
            if isinstance(style, ColumnStyle):
                splitter.column(name, sublayer.splits[name], region, style)
        splitter.row(sublayer.row_layer, sublayer.row_split, region, plan.row_outputs.get(sublayer.row_layer))
        _bring_in_replicas(model, sublayer, calls.context)
        _guard_sublayer(model, sublayer, region)
        if not all(padded.size for padded in sublayer.row_split.padded):
            calls.randomness.has_idle_rank = True
    for name, experts in plan.experts.items():
        splitter.experts(name, experts, plan.row_outputs.get(join(name, experts.spec.down.name)))
    for name, split in plan.gathered.items():
        splitter.gathered(name, split)
    for name, split in plan.embeddings.items():
        splitter.embedding(name, split)


def _bring_in_replicas(model: nn.Module, sublayer: SublayerPlan, context: MeshContext) -> None:
    """Lets a sublayer's region use the members that stay whole."""
    module = model.get_submodule(sublayer.name)
    for name, style in sublayer.styles.items():
        if style is REPLICATED:
            sum_gradients(model.get_submodule(name), context)
        elif isinstance(style, Scattered):
            scatter_output(model.get_submodule(name), context, sublayer.splits.get(name))
        elif isinstance(style, Sliced):
            member = name.rpartition(".")[2]
            parameters = [each for each, _ in module.named_parameters() if each.partition(".")[0] == member]
            slice_parameters(module, parameters, context, sublayer.splits[name])


def _guard_sublayer(model: nn.Module, sublayer: SublayerPlan, region: Region) -> None:
    module = model.get_submodule(sublayer.name)
    module.register_forward_pre_hook(region.before_sublayer)
    module.register_forward_hook(region.after_sublayer, always_call=True)
    if region.context.size > 1:
        module.register_forward_pre_hook(LayerGuard(module, sublayer.split_layers))
    for child_name, child in module.named_children():
        name = join(sublayer.name, child_name)
        style = sublayer.styles.get(name)
        if name not in sublayer.split_layers and style is not OUTSIDE and not isinstance(style, Scattered):
            needs_style = name not in sublayer.styles and bool(list(child.parameters(recurse=False)))
            child.register_forward_pre_hook(RegionGuard(region, name, needs_style))


class _Splitter:
    def __init__(
        self, model: nn.Module, calls: Calls, weights: WeightReader | None, quantized: Mapping[str, nn.Module]
    ) -> None:
        self._model, self._calls, self._weights, self._quantized = model, calls, weights, quantized
        self._sharded: dict[Tensor, nn.Parameter] = {}  # by the original, so that a tie stays one
        self._owners = Counter(each for module in model.modules() for each in module.parameters(recurse=False))

    def column(self, name: str, split: Split, region: Region, style: ColumnStyle) -> None:
        layer = self._model.get_submodule(name)
        forward = ColumnForward(layer, region, split, transposed=is_transposed(layer), reads_region=style.reads_region)
        self._install_column(name, forward)

    def gathered(self, name: str, split: Split) -> None:
        layer = self._model.get_submodule(name)
        region = Region(self._calls, name, InnerSplits(split))
        self._install_column(name, GatheringForward(layer, region, split, transposed=is_transposed(layer)))

    def _install_column(self, name: str, forward: ColumnForward) -> None:
        self._install(name, forward, dim=1 if forward.transposed else 0)
        layer = forward.layer
        if layer.bias is not None and self._owners[layer.bias] == 1:  # a tied one stays whole, for its other owner
            layer.bias = self._shard(join(name, "bias"), layer.bias, forward.split, dim=0)

    def experts(self, name: str, plan: ExpertsPlan, outputs: Split | None) -> None:
        module, (spec, inner) = self._model.get_submodule(name), plan
        outer = spec.up_split(inner)
        cuts = {spec.up.name: (outer, spec.up.output_dim), spec.down.name: (inner, spec.down.input_dim)}
        if spec.up.bias:
            cuts[spec.up.bias] = outer, 1
        for member, (split, dim) in cuts.items():
            if (full_name := join(name, member)) in self._quantized:
                delattr(module, member)
                install_kernel(module, member, self._quantized[full_name])
            else:
                setattr(module, member, self._shard(full_name, getattr(module, member), split, dim))
        region = Region(self._calls, name, InnerSplits(inner))
        if outputs is None:
            module.forward = SplitExpertsForward(module, spec, region, inner)
        else:
            module.forward = GatheringExpertsForward(module, spec, region, inner, outputs)
        for child_name, child in module.named_children():
            child.register_forward_pre_hook(RegionGuard(region, join(name, child_name), needs_style=False))

    def row(self, name: str, split: Split, region: Region, outputs: Split | None) -> None:
        layer = self._model.get_submodule(name)
        if outputs is None:
            forward = RowForward(layer, region, split, transposed=is_transposed(layer))
        else:
            forward = GatheringRowForward(layer, region, split, outputs)
        self._install(name, forward, dim=0 if forward.transposed else 1)

    def embedding(self, name: str, split: Split) -> None:
        self._install(name, EmbeddingForward(self._model.get_submodule(name), self._calls, split, name), dim=0)

    def _install(self, name: str, forward: SplitForward, dim: int) -> None:
        if name in self._quantized:
            weight = forward.layer.weight
            forward.install(self._quantized[name])
            vars(forward.layer)["weight"] = AbsentWeight(weight.shape, weight.dtype, self._calls.context.device)
        else:
            forward.install(self._shard(join(name, "weight"), forward.layer.weight, forward.split, dim))

    def _shard(self, name: str, original: Tensor, split: Split, dim: int) -> nn.Parameter:
        """Reads a parameter whose `dim` holds the features of `split`."""
        if original not in self._sharded:
            context, placement = self._calls.context, split.placement(dim)
            wanted = {dim: split.used[context.rank]} if isinstance(placement, ResolvedShard) else {}
            if self._weights is None:
                shape = local_shape((placement,), tuple(original.shape), context.coordinate)
                local = original.detach().new_empty(shape)
            else:
                local = self._weights.floats(name, original.dtype, wanted).to(context.device)
            part = wrap_local(local, context, tuple(original.shape), (placement,), is_of_model=True)
            sharded = sharded_like(part, original)
            vars(sharded).update(vars(original))  # marks such as transformers' for a weight that is initialized
            self._sharded[original] = cast(nn.Parameter, sharded)
        return self._sharded[original]
