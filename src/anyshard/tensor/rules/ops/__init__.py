"""The rules, grouped by kind of op. Importing a module registers its ops."""

from anyshard.tensor.rules.ops import (  # noqa: F401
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
