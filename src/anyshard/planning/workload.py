"""What running a model asks of memory, of the cores and of the network, from its skeleton alone."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from anyshard.hf.pipeline.stages import layer_list
from anyshard.models.families import decoder_spec
from anyshard.models.heads import divide_heads
from anyshard.models.inventory import Weight, list_weights
from anyshard.models.language_model import HeadSizes, cached_bytes_per_token, head_sizes, vocabulary_size
from anyshard.quant import QuantFormat

_FLOAT_BYTES = 4


class Products(NamedTuple):
    """The weights of a layer, or of the output layer."""

    dense_bytes: float
    expert_bytes: float
    expert_chance: float  # that one token needs a given expert
    multiply_adds: float  # for each token

    def bytes_read(self, rows: float) -> float:
        return self.dense_bytes + self.expert_bytes * (1 - (1 - self.expert_chance) ** rows)


class Workload(NamedTuple):
    """Sizes for each token and layer are the mean of all layers'."""

    layer_bytes: list[int]  # of each layer
    vocabulary_bytes: int  # of the token embedding and the output layer
    other_bytes: int  # which every rank holds
    layer: Products
    output: Products
    hidden_bytes: int  # for each token, as all sizes from here on
    logit_bytes: int
    gathered_bytes: float  # in a layer that is split by tensors
    cached_bytes: float  # in a layer
    heads: HeadSizes
    quant_format: QuantFormat | None  # of most weights
    dtype: torch.dtype
    is_native: bool  # whether the native decoder runs it

    @property
    def layers(self) -> int:
        return len(self.layer_bytes)

    def kv_heads_by_rank(self, shares: Sequence[float]) -> list[int]:
        """Ranks whose query heads read the same KV head each hold it."""
        query_heads, kv_heads, head_dim = self.heads
        return [len(each.kv) for each in divide_heads(head_dim, query_heads, max(1, query_heads // kv_heads), shares)]


def workload_of(skeleton: Any, formats: Mapping[str, QuantFormat], cache_bits: int) -> Workload:
    embedding, output_layer = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    outputs = set(output_layer.parameters()) if output_layer else set()
    tables = outputs | set(embedding.parameters())
    prefix, weights = f"{layer_list(skeleton)}.", list_weights(skeleton, formats)
    by_layer: dict[str, list[Weight]] = defaultdict(list)
    for weight in weights:
        if weight.name.startswith(prefix):
            by_layer[weight.name.removeprefix(prefix).partition(".")[0]].append(weight)
    layers = list(by_layer.values()) or [[each for each in weights if each.parameter not in tables]]
    in_layers = [weight for layer in layers for weight in layer]

    layer_bytes = [sum(weight.nbytes for weight in layer) for layer in layers]
    vocabulary_bytes = sum(weight.nbytes for weight in weights if weight.parameter in tables)
    chosen = max((each.top_k for each in skeleton.modules() if type(vars(each).get("top_k")) is int), default=1)
    hidden, heads = embedding.weight.shape[1], head_sizes(skeleton.config)
    queries = heads.query_heads * heads.head_dim
    is_native = bool(formats) and skeleton.dtype is torch.float32 and any(map(decoder_spec, skeleton.modules()))
    cached_bytes = cached_bytes_per_token(skeleton) / len(layers) * (cache_bits / 32 if is_native else 1)
    # An MLP's inner features are gathered too. They are the inputs of the widest weight that gives hidden states.
    inner = max((_inner_features(each, hidden, chosen) for each in in_layers), default=0)
    return Workload(
        layer_bytes=layer_bytes,
        vocabulary_bytes=vocabulary_bytes,
        other_bytes=sum(weight.nbytes for weight in weights) - sum(layer_bytes) - vocabulary_bytes,
        layer=_products(in_layers, chosen, len(layers)),
        output=_products([weight for weight in weights if weight.parameter in outputs], chosen, 1),
        hidden_bytes=hidden * skeleton.dtype.itemsize,
        logit_bytes=vocabulary_size(skeleton.config) * _FLOAT_BYTES,
        gathered_bytes=(2 * hidden + queries + inner if is_native else 4 * hidden) * _FLOAT_BYTES,
        cached_bytes=cached_bytes,
        heads=heads,
        quant_format=max(in_layers, key=lambda weight: weight.nbytes).quant_format,
        dtype=skeleton.dtype,
        is_native=is_native,
    )


def _inner_features(weight: Weight, hidden: int, chosen: int) -> int:
    if weight.quant_format is None or weight.quant_format.n != hidden:
        return 0
    return weight.quant_format.k * min(chosen, weight.experts)


def _products(weights: Sequence[Weight], chosen: int, layers: int) -> Products:
    """Of the mean layer, in which a token goes to `chosen` experts."""
    stacks = [weight for weight in weights if weight.parameter.ndim == 3 and len(weight.parameter) > chosen > 1]
    chance = chosen / len(stacks[0].parameter) if stacks else 1.0
    expert_bytes = sum(weight.nbytes for weight in stacks)
    spared = (1 - chance) * sum(weight.parameter.numel() for weight in stacks)
    return Products(
        dense_bytes=(sum(weight.nbytes for weight in weights) - expert_bytes) / layers,
        expert_bytes=expert_bytes / layers,
        expert_chance=chance,
        multiply_adds=(sum(weight.parameter.numel() for weight in weights) - spared) / layers,
    )
