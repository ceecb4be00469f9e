"""What the planner must know of a model that runs on transformers' own code, from its skeleton alone."""

from collections import defaultdict
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import torch

from anyshard.convert.opened_model import Outline
from anyshard.hf.pipeline.probing import whole_cut
from anyshard.hf.pipeline.stages import StageCut, layer_list
from anyshard.hf.summary import summarize
from anyshard.models.inventory import Weight, list_weights
from anyshard.models.language_model import cached_bytes_per_token, head_sizes, vocabulary_size
from anyshard.planning.arrangement import Stage
from anyshard.planning.sizes import RankSummary
from anyshard.planning.workload import FLOAT_BYTES, FloatFormat, Products, WeightSize, Workload


class SkeletonSizes:
    def __init__(self, outline: Outline) -> None:
        self._outline = outline

    @cached_property
    def whole_cut(self) -> StageCut:
        return whole_cut(self._outline.skeleton)

    def require_pipeline(self) -> None:
        _ = self.whole_cut

    def summarize(self, stage: Stage) -> list[RankSummary]:
        return summarize(self._outline, stage.shares, stage.layers).ranks

    def workload(self, cache_bits: int) -> Workload:
        skeleton: Any = self._outline.skeleton
        embedding, output_layer = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
        outputs = set(output_layer.parameters()) if output_layer else set()
        tables = outputs | set(embedding.parameters())
        prefix, weights = f"{layer_list(skeleton)}.", list_weights(*self._outline)
        by_layer: dict[str, list[Weight]] = defaultdict(list)
        for weight in weights:
            if weight.name.startswith(prefix):
                by_layer[weight.name.removeprefix(prefix).partition(".")[0]].append(weight)
        layers = list(by_layer.values()) or [[each for each in weights if each.parameter not in tables]]
        in_layers = [weight for layer in layers for weight in layer]

        layer_bytes = [sum(weight.nbytes for weight in layer) for layer in layers]
        vocabulary_bytes = sum(weight.nbytes for weight in weights if weight.parameter in tables)
        chosen = max((each.top_k for each in skeleton.modules() if type(vars(each).get("top_k")) is int), default=1)
        hidden, floats = (
            embedding.weight.shape[1],
            FloatFormat(skeleton.dtype.itemsize, partial(_product, skeleton.dtype)),
        )
        return Workload(
            layer_bytes=layer_bytes,
            vocabulary_bytes=vocabulary_bytes,
            other_bytes=sum(weight.nbytes for weight in weights) - sum(layer_bytes) - vocabulary_bytes,
            layer=Products.of([_size_of(weight, chosen) for weight in in_layers], len(layers)),
            output=Products.of([_size_of(weight, chosen) for weight in weights if weight.parameter in outputs]),
            hidden_bytes=hidden * skeleton.dtype.itemsize,
            logit_bytes=vocabulary_size(skeleton.config) * FLOAT_BYTES,
            gathered_bytes=4 * hidden * FLOAT_BYTES,
            cached_bytes=cached_bytes_per_token(skeleton) / len(layers),
            heads=head_sizes(skeleton.config),
            weight_format=max(in_layers, key=lambda weight: weight.nbytes).quant_format or floats,
            is_native=False,
        )


def _size_of(weight: Weight, chosen: int) -> WeightSize:
    """A token goes to `chosen` experts."""
    is_stack = weight.parameter.ndim == 3 and len(weight.parameter) > chosen > 1
    return WeightSize(weight.nbytes, weight.parameter.numel(), chosen / len(weight.parameter) if is_stack else 1.0)


def _product(dtype: torch.dtype, memory: Any, shape: tuple[int, int]) -> Callable[[], object]:
    weight = torch.from_numpy(memory).view(dtype).view(-1, shape[1])
    return partial(torch.nn.functional.linear, weight.new_ones(shape), weight)
