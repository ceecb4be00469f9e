"""Makes the tensor-parallel layers that a plan calls for."""

from collections.abc import Mapping
from typing import cast

from torch import Tensor, nn

from anyshard.comm import MeshContext
from anyshard.layout import ResolvedShard
from anyshard.models.io.reader import WeightReader
from anyshard.models.plan import ModelPlan
from anyshard.parallel.tensor import (
    ColumnParallelLinear,
    Region,
    RowParallelLinear,
    Split,
    VocabParallelEmbedding,
    has_dropout,
)
from anyshard.quant import is_transposed, keep_embedding_scale
from anyshard.tensor import sharded_like, wrap_local


def read_split_layers(
    model: nn.Module, weights: WeightReader, plan: ModelPlan, quantized: Mapping[str, nn.Module], context: MeshContext
) -> dict[str, nn.Module]:
    """Makes each split layer, around its part in `quantized` or else this rank's floats. The model is unchanged."""
    maker = _LayerMaker(model, weights, quantized, context)
    layers: dict[str, nn.Module] = {}
    drops_out = has_dropout(model)
    for sublayer in plan.sublayers:
        region = Region(context, drops_out)
        for name, split in sublayer.column_splits.items():
            layers[name] = maker.column(name, split, region)
        layers[sublayer.row_layer] = maker.row(sublayer.row_layer, sublayer.row_split, region)
    if plan.output_layer:
        split = plan.vocabulary[plan.output_layer]
        layers[plan.output_layer] = maker.column(plan.output_layer, split, Region(context), gather_output=True)
    if plan.embedding:
        layers[plan.embedding] = maker.embedding(plan.embedding, plan.vocabulary[plan.embedding])
    return layers


class _LayerMaker:
    def __init__(
        self, model: nn.Module, weights: WeightReader, quantized: Mapping[str, nn.Module], context: MeshContext
    ) -> None:
        self._model, self._weights, self._quantized, self._context = model, weights, quantized, context
        self._sharded: dict[Tensor, nn.Parameter] = {}  # by the original, so that a tie stays one

    def column(self, name: str, split: Split, region: Region, gather_output: bool = False) -> nn.Module:
        linear = cast(nn.Linear, self._model.get_submodule(name))
        transposed = is_transposed(linear)
        weight = self._weight(name, linear.weight, split, dim=1 if transposed else 0)
        bias = None if linear.bias is None else self._shard(f"{name}.bias", linear.bias, split, dim=0)
        return ColumnParallelLinear(region, split, weight, bias, transposed=transposed, gather_output=gather_output)

    def row(self, name: str, split: Split, region: Region) -> nn.Module:
        linear = cast(nn.Linear, self._model.get_submodule(name))
        transposed = is_transposed(linear)
        weight = self._weight(name, linear.weight, split, dim=0 if transposed else 1)
        return RowParallelLinear(region, split, weight, linear.bias, transposed=transposed)

    def embedding(self, name: str, split: Split) -> nn.Module:
        original = cast(nn.Embedding, self._model.get_submodule(name))
        weight = self._weight(name, original.weight, split, dim=0)
        layer = VocabParallelEmbedding(self._context, split, weight, original.embedding_dim, original.padding_idx)
        return keep_embedding_scale(layer, original).to(self._context.device)

    def _weight(self, layer: str, original: Tensor, split: Split, dim: int) -> nn.Parameter | nn.Module:
        if layer in self._quantized:
            return self._quantized[layer]
        return self._shard(f"{layer}.weight", original, split, dim)

    def _shard(self, name: str, original: Tensor, split: Split, dim: int) -> nn.Parameter:
        """Reads a parameter whose `dim` holds the features of `split`."""
        if original not in self._sharded:
            context, placement = self._context, split.placement(dim)
            wanted = {dim: split.used[context.rank]} if isinstance(placement, ResolvedShard) else {}
            local = self._weights.floats(name, original.dtype, wanted).to(context.device)
            sharded = wrap_local(local, context, tuple(original.shape), (placement,))
            self._sharded[original] = cast(nn.Parameter, sharded_like(sharded, original))
        return self._sharded[original]
