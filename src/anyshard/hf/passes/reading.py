"""Reads the quantized layers of a skeleton, and the tensors that every rank holds whole."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from anyshard.convert.formats.reader import Recipe, WeightReader
from anyshard.distributed import MeshContext
from anyshard.hf.tp_plan import ModelPlan
from anyshard.models.matrices import Matrix
from anyshard.models.skeleton import assign
from anyshard.models.survey import Survey
from anyshard.parallel.data import shard_parameters
from anyshard.quant import (
    QuantizedEmbedding,
    QuantizedLinear,
    QuantizedStack,
    is_plain_embedding,
    keep_embedding_scale,
    linear_from_packed,
    packed_weight,
    tie,
)


def restore_read_weights(
    model: nn.Module,
    weights: WeightReader,
    matrices: Mapping[str, Matrix],
    recipes: Mapping[str, Recipe],
    context: MeshContext | None,
) -> dict[str, Matrix]:
    """Gives floats to each layer that is stored quantized though the model's code reads its weight. Returns the rest.

    The first release stored such layers, as Mamba has.
    """
    read_layers = Survey(model).read_layers
    for name in read_layers & matrices.keys():
        matrix, stub = matrices[name], model.get_parameter(matrices[name].parameter)
        packed = weights.packed(matrix, recipes[name])
        values = linear_from_packed(packed).dequantize().to(_device_of(context), stub.dtype)
        assign(model, matrix.parameter, nn.Parameter(values.T.contiguous() if matrix.is_transposed else values))
    return {name: matrix for name, matrix in matrices.items() if name not in read_layers}


def read_quantized_layers(
    model: nn.Module,
    weights: WeightReader,
    matrices: Mapping[str, Matrix],
    plan: ModelPlan,
    recipes: Mapping[str, Recipe],
    context: MeshContext | None,
) -> dict[str, nn.Module]:
    """Makes this rank's part of each matrix, and of each embedding whose table is one. The model is unchanged.

    A part of a split layer has no bias and no embedding scale: the split layer applies those.
    """
    rank, device = (context.rank if context else 0), _device_of(context)
    layers: dict[str, nn.Module] = {}
    by_weight: dict[Tensor, QuantizedLinear] = {}
    for name, matrix in matrices.items():
        part = plan.part_of(name, matrix.outputs, matrix.inputs, rank)
        if matrix.experts is not None:
            layers[name] = QuantizedStack(weights.packed(matrix, recipes[name], part)).to(device)
            continue
        linear = cast(nn.Linear, model.get_submodule(name))  # or an embedding, whose table is held as such a layer
        twin = by_weight.get(linear.weight)
        packed = packed_weight(twin) if twin else weights.packed(matrix, recipes[name], part)
        layer = linear_from_packed(packed, linear.weight.dtype).to(device)
        if twin:
            tie(layer, twin)
        if name not in plan.layers and not isinstance(linear, nn.Embedding):
            layer.bias = linear.bias
        layers[name] = by_weight[linear.weight] = layer

    for name, module in model.named_modules():
        if isinstance(module, nn.Embedding) and module.weight in by_weight:
            if not is_plain_embedding(module):
                raise ValueError(f"{name} is a {type(module).__name__}, which cannot share a quantized weight")
            layers[name] = QuantizedEmbedding(
                by_weight[module.weight], module.weight.dtype, is_tied=name not in matrices
            )
            if name not in plan.layers:
                keep_embedding_scale(layers[name], module)
    return layers


def read_data_shards(model: nn.Module, weights: WeightReader, context: MeshContext, shares: Sequence[float]) -> None:
    """Reads this rank's share of the parameters, for data parallelism."""
    shard_parameters(model, context, shares, lambda name, dtype, box: weights.floats(name, dtype, dict(enumerate(box))))


def _device_of(context: MeshContext | None) -> torch.device:
    return context.device if context else torch.device("cpu")
