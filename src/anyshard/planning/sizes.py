"""What the planner must know of a model, and how a model spec tells it."""

from math import prod
from typing import NamedTuple, Protocol

from anyshard.decoder import divide_vocabulary
from anyshard.layout import Ranges, total
from anyshard.layout.heads import HeadSizes
from anyshard.planning.arrangement import Arrangement, Stage
from anyshard.planning.workload import FLOAT_BYTES, Products, WeightSize, Workload
from anyshard.spec.blocks import Attention, Mlp
from anyshard.spec.components import Floats, Linear, Norm, RankPart, weights_in
from anyshard.spec.model_spec import ModelSpec


class RankSummary(NamedTuple):
    """Heads and columns are those of the first layer that has them."""

    first_layer: int = 0
    layers: int = 0
    heads: int = 0
    kv_heads: int = 0
    mlp_columns: int = 0
    vocabulary: int = 0
    weight_bytes: int = 0


class ModelSizes(Protocol):
    def workload(self, cache_bits: int) -> Workload: ...

    def require_pipeline(self) -> None:
        """Raises ValueError, with the reason, if the model cannot be split by layers."""

    def summarize(self, stage: Stage) -> list[RankSummary]:
        """What each of the stage's ranks holds."""


def summarize_ranks(sizes: ModelSizes, arrangement: Arrangement, ranks: int) -> list[RankSummary]:
    summaries = {rank: each for stage in arrangement for rank, each in zip(stage.ranks, sizes.summarize(stage))}
    return [summaries.get(rank, RankSummary()) for rank in range(ranks)]


class SpecSizes:
    """Those of a native causal model."""

    def __init__(self, spec: ModelSpec) -> None:
        assert spec.output is not None
        self._spec, self._output = spec, spec.output.linear
        self._tables = {each.name: each for each in weights_in([spec.tokens, self._output])}.values()  # tied ones once
        self._other_bytes = sum(_size_of(each).nbytes for each in weights_in([spec.positions, spec.final_norm]))

    def require_pipeline(self) -> None:
        pass

    def workload(self, cache_bits: int) -> Workload:
        spec, part, count = self._spec, _CountedPart(0, [1]), len(self._spec.layers)
        blocks = [block for layer in spec.layers for block in layer]
        by_layer = [
            [_size_of(each, block.experts_per_token) for block in layer for each in weights_in(block)]
            for layer in spec.layers
        ]
        inner = sum(sum(block.fields(part)["inner"]) * block.experts_per_token for block in blocks)
        kv_shapes = [shape for block in blocks if (shape := block.kv_shape(part, 16))]
        attention = next(each for each in blocks if isinstance(each, Attention))
        linears = [each for each in weights_in(blocks) if isinstance(each, Linear)]
        return Workload(
            layer_bytes=[sum(each.nbytes for each in layer) for layer in by_layer],
            vocabulary_bytes=sum(_size_of(each).nbytes for each in self._tables),
            other_bytes=self._other_bytes,
            layer=Products.of([each for layer in by_layer for each in layer], count),
            output=Products.of([_size_of(self._output)]),
            hidden_bytes=spec.hidden_size * FLOAT_BYTES,
            logit_bytes=self._output.format.n * FLOAT_BYTES,
            gathered_bytes=(inner + len(blocks) * spec.hidden_size) * FLOAT_BYTES / count,
            cached_bytes=sum(2 * each.heads * each.head_dim for each in kv_shapes) * cache_bits / 8 / count,
            heads=HeadSizes(attention.query_heads, attention.kv_heads, attention.head_dim),
            weight_format=max(linears, key=lambda each: _size_of(each).nbytes).format,
            is_native=True,
        )

    def summarize(self, stage: Stage) -> list[RankSummary]:
        return [self.summarize_rank(stage, rank) for rank in range(len(stage.ranks))]

    def summarize_rank(self, stage: Stage, rank: int) -> RankSummary:
        """Every rank maps the whole token embedding, and reads few rows, so its bytes count as the output's do."""
        layers, part = stage.layers or range(len(self._spec.layers)), _CountedPart(rank, stage.shares)
        fields = [(block, block.fields(part)) for index in layers for block in self._spec.layers[index]]
        attention = next(own for block, own in fields if isinstance(block, Attention))
        columns = next(own["inner"][rank] for block, own in fields if isinstance(block, Mlp))
        tokens = self._output.format.n
        vocabulary = 0 if layers.start else divide_vocabulary(tokens, stage.shares)[rank]
        nbytes = (
            part.nbytes + self._other_bytes + sum(_size_of(each).nbytes for each in self._tables) * vocabulary // tokens
        )
        heads = attention["query_heads"], attention["kv_heads"]
        return RankSummary(layers.start, len(layers), *heads, columns, vocabulary, nbytes)


class _CountedPart(RankPart):
    """Adds up the bytes of the weights that it is asked for."""

    nbytes = 0

    def floats(self, weight: Floats | None) -> None:
        self.nbytes += _size_of(weight).nbytes if weight else 0

    def norm(self, norm: Norm | None) -> None:
        self.nbytes += sum(_size_of(each).nbytes for each in weights_in(norm))

    def channels(self, linear: Linear, ranges: Ranges) -> list[None]:
        own = linear.format.sized(total(ranges), linear.format.k)
        self.nbytes += (linear.experts or 1) * (own.nbytes + (FLOAT_BYTES * own.n if linear.bias else 0))
        return [None]


def _size_of(weight: Linear | Floats, experts_per_token: int = 1) -> WeightSize:
    if isinstance(weight, Floats):
        return WeightSize(FLOAT_BYTES * prod(weight.shape), prod(weight.shape))
    experts, each = weight.experts or 1, weight.format
    return WeightSize(experts * each.nbytes, experts * each.n * each.k, min(1.0, experts_per_token / experts))
