"""What blocks are made of: the names and sizes of stored weights, and the rank that holds a part of them."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import msgspec

from anyshard.layout import Ranges, apportion_in_units
from anyshard.spec.quant_format import BLOCK, QuantFormat


class Unsupported(Exception):
    """The native decoder cannot compute this model, or this call of it. The message says why."""


class Data(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Its types are checked as it is decoded."""


class Floats(Data, frozen=True, kw_only=True):
    name: str
    shape: tuple[int, ...]


class Linear(Data, frozen=True, kw_only=True):
    """A quantized matrix, or a stack with one for each expert. Its tensors are `name.codes` and so on."""

    name: str
    format: QuantFormat
    bias: Floats | None = None
    experts: int | None = None


class Norm(Data, frozen=True, kw_only=True):
    """RMS norm, or layer norm if it subtracts the mean."""

    weight: Floats
    bias: Floats | None = None
    epsilon: float
    weight_offset: float = 0.0
    subtracts_mean: bool = False


class Embedding(Data, frozen=True, kw_only=True):
    weight: Floats
    packed: Linear | None = None  # which holds the weight instead, as a tied output layer does
    scale: float = 1.0


def weights_in(value: object) -> Iterator[Linear | Floats]:
    """Those of any part of a spec, or of a list of parts. A tied weight comes once for each use."""
    if isinstance(value, Embedding):
        value = value.packed or value.weight
    if isinstance(value, (Linear, Floats)):
        yield value
    if isinstance(value, (Data, list)):
        for member in value if isinstance(value, list) else msgspec.structs.astuple(value):
            yield from weights_in(member)


class KvShape(NamedTuple):
    """What a block keeps in the KV cache for each token, on one rank."""

    heads: int
    head_dim: int
    bits: int


class RankPart(ABC):
    """One rank's part of the weights. Every linear layer is divided by its outputs, so no sum crosses ranks."""

    def __init__(self, rank: int, shares: Sequence[float]) -> None:
        self.rank, self.shares = rank, shares

    @abstractmethod
    def floats(self, weight: Floats | None) -> Any:
        """All of it, in float32."""

    @abstractmethod
    def norm(self, norm: Norm | None) -> Any: ...

    @abstractmethod
    def channels(self, linear: Linear, ranges: Ranges) -> list[Any]:
        """One or more layers whose outputs, end to end, are these output channels."""

    def own_range(self, counts: Sequence[int]) -> tuple[int, int]:
        start = sum(counts[: self.rank])
        return start, start + counts[self.rank]

    def divide(self, features: int) -> list[int]:
        """How many each rank gets."""
        return apportion_in_units(features, BLOCK, self.shares)

    def projection(self, linears: Sequence[Linear], ranges: Ranges) -> list[Any]:
        """Some of the outputs of layers that read one input, counted as if those were one layer."""
        layers, first = [], 0
        for linear in linears:
            own: Ranges = []
            for start, stop in ((max(0, a - first), min(linear.format.n, b - first)) for a, b in ranges):
                if start < stop:
                    own.append((own.pop()[0] if own and own[-1][1] == start else start, stop))
            layers += self.channels(linear, own)
            first += linear.format.n
        return layers

    def residual_projection(self, linear: Linear) -> Any:
        """This rank's channels of a block's last layer."""
        (layer,) = self.projection([linear], [self.own_range(self.divide(linear.format.n))])
        return layer


class ResidualBlock(Data, frozen=True, kw_only=True, tag_field="kind"):
    """x + scale * post_norm(block(norm(x))). The file of its kind in csrc/decoder/blocks computes it."""

    norm: Norm
    post_norm: Norm | None = None
    scale: float = 1.0

    @property
    def experts_per_token(self) -> int:
        return 1

    def fields(self, part: RankPart) -> dict[str, Any]:
        """What that file takes for one rank. `inner` says how many inputs of the last layer each rank computes."""
        return {"norm": part.norm(self.norm), "post_norm": part.norm(self.post_norm), "scale": self.scale}

    def kv_shape(self, part: RankPart, bits: int) -> KvShape | None:
        return None
