"""What running a model asks of memory, of the cores and of the network."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from anyshard.layout.heads import HeadSizes, divide_heads
from anyshard.spec.quant_format import QuantFormat

FLOAT_BYTES = 4


class WeightSize(NamedTuple):
    nbytes: int
    elements: int
    chance: float = 1.0  # that one token needs a given part of it, which is less than 1 for experts


class Products(NamedTuple):
    """The weights of a layer, or of the output layer."""

    dense_bytes: float
    expert_bytes: float
    expert_chance: float  # that one token needs a given expert
    multiply_adds: float  # for each token

    @staticmethod
    def of(weights: Sequence[WeightSize], layers: int = 1) -> "Products":
        """Of the mean layer."""
        return Products(
            dense_bytes=sum(each.nbytes for each in weights if each.chance == 1) / layers,
            expert_bytes=sum(each.nbytes for each in weights if each.chance < 1) / layers,
            expert_chance=min((each.chance for each in weights), default=1.0),
            multiply_adds=sum(each.elements * each.chance for each in weights) / layers,
        )

    def bytes_read(self, rows: float) -> float:
        return self.dense_bytes + self.expert_bytes * (1 - (1 - self.expert_chance) ** rows)


class FloatFormat(NamedTuple):
    """How a back end multiplies by weights that are not quantized."""

    itemsize: int
    # Takes a weight's bytes and the shape of the inputs, and returns a function that computes their product.
    product: Callable[[Any, tuple[int, int]], Callable[[], object]]


class Workload(NamedTuple):
    """Sizes for each token and layer are the mean of all layers'."""

    layer_bytes: list[int]  # of each layer
    vocabulary_bytes: int  # of the token embedding and the output layer
    other_bytes: int  # which every rank holds
    layer: Products
    output: Products
    hidden_bytes: int  # for each token, as all sizes from here on
    logit_bytes: int
    gathered_bytes: float  # in a tensor-parallel layer
    cached_bytes: float  # in a layer
    heads: HeadSizes
    weight_format: QuantFormat | FloatFormat  # of most weights
    is_native: bool

    @property
    def layers(self) -> int:
        return len(self.layer_bytes)

    def kv_heads_by_rank(self, shares: Sequence[float]) -> list[int]:
        """Ranks whose query heads read the same KV head each hold it."""
        query_heads, kv_heads, head_dim = self.heads
        return [len(each.kv) for each in divide_heads(head_dim, query_heads, max(1, query_heads // kv_heads), shares)]
