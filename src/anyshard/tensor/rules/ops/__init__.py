"""The rules, grouped by kind of op. Importing a module registers its ops."""

from anyshard.tensor.rules.ops import (
    along,
    arranging,
    counting,
    indexing,
    losses,
    nn_layers,
    ordering,
    pointwise,
    products,
    reductions,
    sampling,
    sdpa,
    spatial,
    views,
)
