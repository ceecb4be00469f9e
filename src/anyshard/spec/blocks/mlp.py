"""down_proj(activation(up_proj(x))). A rank takes some of the inner features."""

from typing import Any, Literal

from anyshard.spec.components import Linear, RankPart, ResidualBlock

# Where `up_proj` gives each feature's gate: nowhere, in the first half of a row, or just before the feature.
Gates = Literal["none", "halves", "pairs"]


class Mlp(ResidualBlock, frozen=True, kw_only=True, tag="mlp"):
    up_proj: list[Linear]
    down_proj: Linear
    activation: Literal["silu", "gelu_tanh", "clamped_swiglu"]
    gates: Gates
    slope: float = 1.0  # of clamped_swiglu, as is the limit
    limit: float = 0.0

    def divide(self, part: RankPart) -> list[int]:
        return part.divide(self.down_proj.format.k)

    def fields(self, part: RankPart) -> dict[str, Any]:
        inner, width = self.divide(part), self.down_proj.format.k
        start, stop = part.own_range(inner)
        ranges = {
            "none": [(start, stop)],
            "halves": [(start, stop), (width + start, width + stop)],
            "pairs": [(2 * start, 2 * stop)],
        }
        return super().fields(part) | {
            "up_proj": part.projection(self.up_proj, ranges[self.gates]),
            "down_proj": part.residual_projection(self.down_proj),
            "inner": inner,
            "activation": self.activation,
            "gates": self.gates,
            "slope": self.slope,
            "limit": self.limit,
        }
