"""All that the ranks know in common about a sharded tensor."""

import weakref
from collections.abc import Iterable

import torch

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.layout import REPLICATE, Layout, Partial, Selection, Shape, local_indices, local_shape
from anyshard.tensor.rules import Operand, dense_strides


class Spec(Operand):
    """Describes a sharded tensor without its values: an `Operand`, with its mesh and this rank's shape.

    Make one with `spec_of`. Equal specs are then one object, so a dispatch key can hash them by address.
    """

    __slots__ = ("__weakref__", "context", "elements", "is_of_model", "local_shape")
    context: MeshContext
    # Set for contiguous floats that are not partial. Where it is equal, local tensors match element by element.
    elements: tuple[object, ...] | None
    # Whether it is a parameter of a split model, or was made from those alone. Plain tensors may then stand beside it.
    is_of_model: bool
    local_shape: Shape

    def __deepcopy__(self, memo: object) -> "Spec":
        return self

    @property
    def selection(self) -> Selection:
        """The indices that this rank holds."""
        return [local_indices(self.layout, dim, size, self.context.coordinate) for dim, size in enumerate(self.shape)]

    def laid_out(self, layout: Layout, order: Shape | None = None) -> "Spec":
        """The spec of a dense copy in another layout."""
        return spec_of(
            self.context, self.shape, self.dtype, layout, dense_strides(self.shape, order), 0, self.is_of_model
        )


_specs: weakref.WeakValueDictionary[object, Spec] = weakref.WeakValueDictionary()


def spec_of(
    context: MeshContext,
    shape: Shape,
    dtype: torch.dtype,
    layout: Layout,
    strides: Shape | None = None,
    offset: int = 0,
    is_of_model: bool = False,
) -> Spec:
    """The one spec with these fields. Without `strides` it is contiguous."""
    if not strides:
        strides = dense_strides(shape)
    key = (shape, strides, offset, dtype, layout, context, is_of_model)
    spec = _specs.get(key)
    if spec is None:
        _torch.patch_for_sharded_tensors()  # every tensor has a spec, and making one of those is no hot path
        spec = _specs[key] = Spec(shape, strides, offset, dtype, layout)
        spec.context, spec.is_of_model = context, is_of_model
        spec.local_shape = local_shape(layout, shape, context.coordinate)
        is_dense = strides == dense_strides(shape) and not offset
        is_simple = is_dense and dtype.is_floating_point and Partial not in map(type, layout)
        spec.elements = (context, shape, layout, dtype) if is_simple else None
    return spec


def fixed(sizes: Iterable[int]) -> Shape:
    """Plans need real sizes. Given symbolic ones, this makes the compiler compile again when they change."""
    return tuple(map(int, sizes))


def replicated(context: MeshContext) -> Layout:
    """The layout in which every rank of the mesh holds the whole tensor."""
    return (REPLICATE,) * len(context.shape)


def spec_of_plain(context: MeshContext, tensor: torch.Tensor) -> Spec:
    """The spec of a plain tensor, which counts as replicated."""
    shape, strides = fixed(tensor.shape), fixed(tensor.stride())
    return spec_of(context, shape, tensor.dtype, replicated(context), strides, is_of_model=True)


def in_order(tensor: torch.Tensor, order: Shape | None) -> torch.Tensor:
    """`tensor`, or a copy, that is dense in this memory order.

    Every local tensor is stored in its global one's order. So where the global one is contiguous, it is too.
    """
    if order is None:
        return tensor.contiguous()
    return tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
