"""Splits the layers that a plan names, and guards the sublayers that they form."""

from collections.abc import Mapping
from typing import Any, cast

from torch import Tensor, nn

from anyshard.layout import ResolvedShard
from anyshard.models.io.reader import WeightReader
from anyshard.models.plan import ModelPlan, SublayerPlan
from anyshard.parallel.tensor import (
    Calls,
    ColumnForward,
    EmbeddingForward,
    LayerGuard,
    Region,
    RegionGuard,
    RowForward,
    Split,
    SplitForward,
    sum_gradients,
)
from anyshard.quant import is_transposed
from anyshard.tensor import sharded_like, wrap_local


def split_layers(
    model: nn.Module, calls: Calls, weights: WeightReader, plan: ModelPlan, quantized: Mapping[str, nn.Module]
) -> None:
    """Gives each layer of the plan its part in `quantized`, or else this rank's floats. It does not communicate."""
    splitter = _Splitter(model, calls, weights, quantized)
    for sublayer in plan.sublayers:
        region = Region(calls, sublayer.row_layer)
        for name, split in sublayer.column_splits.items():
            splitter.column(name, split, region)
        splitter.row(sublayer.row_layer, sublayer.row_split, region)
        _guard_sublayer(model, sublayer, region)
        if not all(padded.size for padded in sublayer.row_split.padded):
            calls.randomness.has_idle_rank = True
    if plan.output_layer:
        region = Region(calls, plan.output_layer)
        splitter.column(plan.output_layer, plan.vocabulary[plan.output_layer], region, gather_output=True)
    if plan.embedding:
        splitter.embedding(plan.embedding, plan.vocabulary[plan.embedding])


def _guard_sublayer(model: nn.Module, sublayer: SublayerPlan, region: Region) -> None:
    module = model.get_submodule(sublayer.name)
    module.register_forward_pre_hook(region.before_sublayer)
    module.register_forward_hook(region.after_sublayer, always_call=True)
    if region.context.size > 1:
        module.register_forward_pre_hook(LayerGuard(module, sublayer.split_layers))
    for name in sublayer.replicated:
        sum_gradients(model.get_submodule(name), region.context)
    for child_name, child in module.named_children():
        name = f"{sublayer.name}.{child_name}" if sublayer.name else child_name
        if name not in sublayer.split_layers:
            needs_style = name not in sublayer.replicated and bool(list(child.parameters(recurse=False)))
            child.register_forward_pre_hook(RegionGuard(region, name, needs_style))


class _Splitter:
    def __init__(
        self, model: nn.Module, calls: Calls, weights: WeightReader, quantized: Mapping[str, nn.Module]
    ) -> None:
        self._model, self._calls, self._weights, self._quantized = model, calls, weights, quantized
        self._sharded: dict[Tensor, nn.Parameter] = {}  # by the original, so that a tie stays one

    def column(self, name: str, split: Split, region: Region, gather_output: bool = False) -> None:
        layer: Any = self._model.get_submodule(name)
        forward = ColumnForward(layer, region, split, transposed=is_transposed(layer), gather_output=gather_output)
        self._install(name, forward, dim=1 if forward.transposed else 0)
        if layer.bias is not None:
            layer.bias = self._shard(f"{name}.bias", layer.bias, split, dim=0)

    def row(self, name: str, split: Split, region: Region) -> None:
        layer = self._model.get_submodule(name)
        forward = RowForward(layer, region, split, transposed=is_transposed(layer))
        self._install(name, forward, dim=0 if forward.transposed else 1)

    def embedding(self, name: str, split: Split) -> None:
        self._install(name, EmbeddingForward(self._model.get_submodule(name), self._calls, split), dim=0)

    def _install(self, name: str, forward: SplitForward, dim: int) -> None:
        if name in self._quantized:
            forward.install(self._quantized[name])
        else:
            forward.install(self._shard(f"{name}.weight", forward.layer.weight, forward.split, dim))

    def _shard(self, name: str, original: Tensor, split: Split, dim: int) -> nn.Parameter:
        """Reads a parameter whose `dim` holds the features of `split`."""
        if original not in self._sharded:
            context, placement = self._calls.context, split.placement(dim)
            wanted = {dim: split.used[context.rank]} if isinstance(placement, ResolvedShard) else {}
            local = self._weights.floats(name, original.dtype, wanted).to(context.device)
            part = wrap_local(local, context, tuple(original.shape), (placement,), is_of_model=True)
            sharded = sharded_like(part, original)
            vars(sharded).update(vars(original))  # marks such as transformers' for a weight that is initialized
            self._sharded[original] = cast(nn.Parameter, sharded)
        return self._sharded[original]
