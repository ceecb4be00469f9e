"""The rules, grouped by kind of op. Importing a module registers its ops."""

from anyshard.rules.ops import (  # noqa: F401
    along,
    arranging,
    attention,
    counting,
    indexing,
    layers,
    losses,
    ordering,
    pointwise,
    products,
    reductions,
    sampling,
    spatial,
    views,
)
