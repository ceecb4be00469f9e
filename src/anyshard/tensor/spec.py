"""All that the ranks know in common about a sharded tensor."""

import weakref

import torch

from anyshard.comm import Ranks
from anyshard.layout import REPLICATE, Box, Layout, Shape, held, local_shape
from anyshard.rules import Operand, dense_strides


class Spec(Operand):
    """Equal specs are one object, so a dispatch key hashes them by address. Make them with `spec_of`."""

    __slots__ = ("__weakref__", "local_shape", "ranks")
    ranks: Ranks
    local_shape: Shape

    @property
    def box(self) -> Box:
        """The indices that this rank holds."""
        return [held(self.layout, dim, size, self.ranks.coordinate) for dim, size in enumerate(self.shape)]

    def laid_out(self, layout: Layout, order: Shape | None = None) -> "Spec":
        """The spec of a dense copy in another layout."""
        return spec_of(self.ranks, self.shape, self.dtype, layout, dense_strides(self.shape, order))


_specs: weakref.WeakValueDictionary[object, Spec] = weakref.WeakValueDictionary()


def spec_of(
    ranks: Ranks, shape: Shape, dtype: torch.dtype, layout: Layout, strides: Shape | None = None, offset: int = 0
) -> Spec:
    key = (shape, strides or dense_strides(shape), offset, dtype, layout, ranks)
    if (spec := _specs.get(key)) is None:
        spec = _specs[key] = Spec(*key[:5])
        spec.ranks, spec.local_shape = ranks, local_shape(layout, shape, ranks.coordinate)
    return spec


def replicated(ranks: Ranks) -> Layout:
    return (REPLICATE,) * len(ranks.shape)


def spec_of_plain(ranks: Ranks, tensor: torch.Tensor) -> Spec:
    return spec_of(ranks, tuple(tensor.shape), tensor.dtype, replicated(ranks), tensor.stride())


def in_order(tensor: torch.Tensor, order: Shape | None) -> torch.Tensor:
    """`tensor`, or a copy, that is dense in this memory order.

    Every local tensor is stored in its global one's order. So where the global one is contiguous, it is too.
    """
    if order is None:
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
