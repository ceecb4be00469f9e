"""Causal attention with grouped queries. A rank takes some query heads, and the KV heads that those read."""

from typing import Any

from anyshard.layout.heads import Heads, divide_heads
from anyshard.spec.components import Floats, KvShape, Linear, Norm, RankPart, ResidualBlock

_MAX_HEAD_DIM = 512
# A key's features share one scale. Beside a larger bias, as Qwen2 has, 8 bits would leave too few for the others.
_LARGEST_BIAS_IN_8_BITS = 4


class Attention(ResidualBlock, frozen=True, kw_only=True, tag="attention"):
    qkv_proj: list[Linear]  # which give all queries, then all keys, then all values
    o_proj: Linear
    query_heads: int
    kv_heads: int
    head_dim: int
    scaling: float
    query_norm: Norm | None = None  # of each head, before RoPE
    key_norm: Norm | None = None
    rope: int | None = None  # an index into the model's
    window: int | None = None  # how many tokens a query sees
    softcap: float = 0.0
    sinks: Floats | None = None  # a score for each query head, of a token whose value is zero

    def __post_init__(self) -> None:
        if not 0 < self.head_dim <= _MAX_HEAD_DIM:
            raise ValueError(f"a head must have from 1 to {_MAX_HEAD_DIM} features")
        if not 0 < self.kv_heads <= self.query_heads or self.query_heads % self.kv_heads:
            raise ValueError("its query heads do not fit its KV heads")
        if self.window is not None and self.window < 1:
            raise ValueError("a sliding window needs a token")

    def _heads(self, part: RankPart) -> list[Heads]:
        return divide_heads(self.head_dim, self.query_heads, self.query_heads // self.kv_heads, part.shares)

    def fields(self, part: RankPart) -> dict[str, Any]:
        heads, width = self._heads(part), self.head_dim
        own, sinks = heads[part.rank], part.floats(self.sinks)
        sections = (0, own.query), (self.query_heads, own.kv), (self.query_heads + self.kv_heads, own.kv)
        ranges = [((first + used.start) * width, (first + used.stop) * width) for first, used in sections]
        return super().fields(part) | {
            "qkv_proj": part.projection(self.qkv_proj, ranges),
            "o_proj": part.residual_projection(self.o_proj),
            "inner": [len(each.query) * width for each in heads],
            "head_dim": width,
            "query_heads": len(own.query),
            "kv_heads": len(own.kv),
            "queries_per_kv": own.queries_per_kv,
            "first_head": own.first,
            "query_norm": part.norm(self.query_norm),
            "key_norm": part.norm(self.key_norm),
            "rope": self.rope,
            "window": self.window,
            "scaling": self.scaling,
            "softcap": self.softcap,
            "sinks": None if sinks is None else sinks[own.query.start : own.query.stop],
        }

    def kv_shape(self, part: RankPart, bits: int) -> KvShape:
        if bits < 16 and max(map(abs, self._key_bias(part))) > _LARGEST_BIAS_IN_8_BITS:
            bits = 16
        return KvShape(len(self._heads(part)[part.rank].kv), self.head_dim, bits)

    def _key_bias(self, part: RankPart) -> list[float]:
        biases: list[float] = []
        for linear in self.qkv_proj:
            biases += [0.0] * linear.format.n if linear.bias is None else part.floats(linear.bias).tolist()
        return biases[self.query_heads * self.head_dim :][: self.kv_heads * self.head_dim]
