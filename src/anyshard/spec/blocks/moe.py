"""A mixture of experts. A rank takes the same inner features of each, so the work is balanced whichever are chosen."""

from collections.abc import Sequence
from typing import Any

from anyshard.layout import apportion, apportion_in_units
from anyshard.spec.blocks.mlp import Mlp
from anyshard.spec.components import Floats, RankPart
from anyshard.spec.quant_format import BLOCK, PANEL

_MAX_IMBALANCE = 1.25  # of a rank's features, to its share of them


class Moe(Mlp, frozen=True, kw_only=True, tag="moe"):
    """It takes the `top_k` experts of highest score, weighed by the scores' softmax."""

    router_weight: Floats
    router_bias: Floats | None = None
    top_k: int
    renormalizes: bool  # then the chosen experts' weights add up to 1

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= (self.down_proj.experts or 0):
            raise ValueError("its router chooses an impossible number of experts")

    @property
    def experts_per_token(self) -> int:
        return self.top_k

    def divide(self, part: RankPart) -> list[int]:
        return divide_experts(self.down_proj.format.k, part.shares)

    def fields(self, part: RankPart) -> dict[str, Any]:
        return super().fields(part) | {
            "router_weight": part.floats(self.router_weight),
            "router_bias": part.floats(self.router_bias),
            "top_k": self.top_k,
            "renormalizes": self.renormalizes,
        }


def divide_experts(features: int, shares: Sequence[float]) -> list[int]:
    """Experts are narrow and hold most of a model, so balance counts for more than whole blocks or panels."""
    even = apportion(features, shares)
    for unit in (BLOCK, PANEL):
        counts = apportion_in_units(features, unit, shares)
        if all(count <= _MAX_IMBALANCE * due for count, due in zip(counts, even)):
            return counts
    return list(even)
