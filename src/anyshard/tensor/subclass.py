"""The tensor subclass, and the autograd functions that lead into and out of it. Its ops are in `dispatch`."""

import copy
import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.utils.hooks import RemovableHandle

from anyshard import _torch
from anyshard.distributed import MeshContext, context_of, on_behalf_of, require_alike
from anyshard.layout import (
    REPLICATE,
    Layout,
    Partial,
    Placement,
    as_placements,
    gradient_layout,
    resolve,
    without_partial,
)
from anyshard.tensor.compiling import in_graph
from anyshard.tensor.dtensor_layouts import dtensor_layout, dtensor_placement
from anyshard.tensor.memory import Memory, Unwrapped, owned
from anyshard.tensor.tensor_spec import Spec, replicated, spec_of_plain
from anyshard.tensor.validation import on_mesh_device, spec_of_shards, spec_of_stated_shards

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor

_base = _torch.TensorBase
_read_gradient = _base.grad.__get__


class ShardedTensor(Tensor):
    """A tensor whose elements are spread over a mesh, in shards that may be uneven or empty.

    Its shape is the global one, and every op gives what one process would. All ranks must run the same ops.
    """

    _local: Tensor
    _spec: Spec
    _memory: Memory
    _gradient_hook: RemovableHandle | None = None
    __torch_function__: ClassVar[Any]

    def __new__(cls, *args: Any, **kwargs: Any) -> "ShardedTensor":
        raise TypeError("make a ShardedTensor with anyshard.distribute or ShardedTensor.from_local")

    @staticmethod
    @_torch.never_compiled
    def from_local(local: Tensor, mesh: DeviceMesh, placements: Sequence[Placement]) -> "ShardedTensor":
        """Joins the ranks' tensors, whose sizes along a sharded dim may be anything. Gradients flow back.

        It shares memory with a contiguous `local`. It raises if replicas differ by more than rounding.
        """
        if torch.compiler.is_dynamo_compiling():
            # The compiler passes on only plain constants, not placements that the graph has made.
            recipes = [
                (type(each), {name: getattr(each, name) for name in each.__dataclass_fields__}) for each in placements
            ]
            return in_graph(_from_local_in_graph, local, mesh, recipes)  # type: ignore[return-value]
        context = context_of(mesh)
        spec = spec_of_shards(local, context, placements)
        return FromLocal.apply(on_mesh_device(local, context), spec)

    @property
    def device_mesh(self) -> DeviceMesh:
        return self._spec.context.mesh

    @property
    def placements(self) -> tuple[Placement, ...]:
        """The tensor's placements, one for each mesh axis. A `Shard` always states its sizes."""
        return as_placements(self._spec.layout, self._spec.context.shape)

    @_torch.never_compiled
    def to_local(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """This rank's part, sharing its memory.

        Its gradient is read as laid out like this tensor. Where the ranks use a replicated tensor for
        different work, say `grad_placements=[Partial()]`, so that their gradients add up.
        """
        self._memory.refresh()
        if not (torch.is_grad_enabled() and self.requires_grad):
            return self._local.detach()
        layout = gradient_layout(self._spec.layout) if grad_placements is None else self._resolve(grad_placements)
        gradient_spec = self._spec.laid_out(layout)
        if gradient_spec.local_shape != self._spec.local_shape:
            raise ValueError(f"grad_placements must give each rank the shape that {self.placements} does")
        return _ToLocal.apply(self, gradient_spec)

    @_torch.never_compiled
    def full_tensor(self, *, grad_placements: Sequence[Placement] | None = None) -> Tensor:
        """A plain copy of the whole tensor, on every rank."""
        with on_behalf_of("full_tensor"):
            whole = _Redistribute.apply(self, replicated(self._spec.context))
        return whole.to_local(grad_placements=grad_placements)

    @_torch.never_compiled
    def redistribute(self, placements: Sequence[Placement]) -> "ShardedTensor":
        """A copy in another layout, or this tensor if it has that layout already."""
        with on_behalf_of("redistribute"):
            return redistributed(self, self._resolve(placements))

    def to_dtensor(self) -> "DTensor":
        """The same values as a DTensor. Data moves wherever the shards are not those of `torch.chunk`."""
        from torch.distributed.tensor import DTensor

        spec = self._spec
        # DTensor's backward pass does not expect the gradient of an addend to be whole.
        ours = [REPLICATE if isinstance(p, Partial) and self.requires_grad else p for p in self.placements]
        theirs = [dtensor_placement(placement) for placement in ours]
        with on_behalf_of("to_dtensor"):
            local = redistributed(self, dtensor_layout(ours, spec.shape, spec.context.shape)).to_local().contiguous()
        strides = spec.laid_out(spec.layout).strides
        return DTensor.from_local(local, self.device_mesh, theirs, shape=self.shape, stride=strides)

    def _resolve(self, placements: Sequence[Placement]) -> Layout:
        return resolve(placements, self._spec.shape, self._spec.context.shape)

    def __repr__(self) -> str:  # type: ignore[override]
        spec = self._spec
        return (
            f"ShardedTensor(shape={spec.shape}, dtype={spec.dtype}, placements={list(self.placements)}, "
            f"local_shape={spec.local_shape}{', requires_grad=True' if self.requires_grad else ''})"
        )

    # What follows overrides the parts of Tensor that would read the wrapper, which has no data.

    def __format__(self, format_spec: str) -> str:
        is_scalar = not self._spec.shape
        if format_spec and is_scalar:
            return format(self.item(), format_spec)
        return format(repr(self), format_spec)

    def tolist(self) -> Any:
        return self.detach().full_tensor().tolist()  # type: ignore[attr-defined]

    def numpy(self, *, force: bool = False) -> Any:
        return self.full_tensor().numpy(force=force)

    def __reduce_ex__(self, protocol: object) -> Any:
        raise TypeError("a ShardedTensor cannot be pickled, as it is one rank's part: use its full_tensor()")

    def __deepcopy__(self, memo: dict[int, Any]) -> "ShardedTensor":
        if not self.is_leaf:
            raise RuntimeError("only a tensor that is a leaf of the autograd graph can be deep-copied")
        result: Any = self.detach().clone().requires_grad_(self.requires_grad)
        memo[id(self)] = result
        result.grad = copy.deepcopy(self.grad, memo)
        extras = {name: value for name, value in vars(self).items() if name not in _INTERNAL_ATTRIBUTES}
        vars(result).update(copy.deepcopy(extras, memo))
        return result

    def backward(
        self,
        gradient: Tensor | None = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        inputs: Tensor | Sequence[Tensor] | None = None,
    ) -> None:
        # Not through __torch_function__, which would switch off its checks inside the user's hooks.
        torch.autograd.backward(self, gradient, retain_graph, create_graph, inputs=inputs)

    def requires_grad_(self, requires_grad: bool = True) -> "ShardedTensor":
        with _torch.without_torch_function():
            _base.requires_grad_(self, requires_grad)
            if requires_grad and self.is_leaf and self._gradient_hook is None:
                self._gradient_hook = self.register_hook(_gradient_layout_hook(weakref.ref(self)))
        return self

    def _become(self, other: Tensor) -> None:
        """Makes this object stand for `other`'s shape, layout and memory, as assigning to `.data` does."""
        if not isinstance(other, ShardedTensor):
            if not (self._spec.is_of_model and other.shape == self.shape):
                raise TypeError(
                    f"the data of a ShardedTensor of shape {self._spec.shape} cannot become a plain tensor of shape "
                    f"{tuple(other.shape)}: use anyshard.distribute"
                )
            other = sharded_as(other.detach(), self._spec)
        with _torch.without_torch_function():
            _base.data.__set__(self, other)
        self._local, self._spec, self._memory = other._local, other._spec, other._memory

    def _exchange_with(self, other: "ShardedTensor") -> None:
        """Makes each of the two objects stand for the other's tensor, with its place in autograd's graph."""
        retains_grad = self.retains_grad
        _torch.swap_implementations(self, other)
        for name in ("_local", "_spec", "_memory"):
            vars(self)[name], vars(other)[name] = vars(other)[name], vars(self)[name]
        if retains_grad:
            self.retain_grad()

    def _gradient(self) -> Tensor | None:
        with _torch.without_torch_function():
            return _read_gradient(self)

    # Optimizers read these for every parameter, and `__torch_function__` would take most of that time.
    is_sparse = False
    dtype = property(attrgetter("_spec.dtype"))
    device = property(attrgetter("_local.device"))
    grad = property(_gradient, _base.grad.__set__, _base.grad.__delete__)
    data = property(_base.data.__get__, _become)
    requires_grad = property(_base.requires_grad.__get__, requires_grad_)  # type: ignore[arg-type]


_INTERNAL_ATTRIBUTES = ("_local", "_spec", "_memory", "_gradient_hook")


def wrap(local: Tensor, spec: Spec, memory: Memory | None = None) -> ShardedTensor:
    """Makes a sharded tensor of a local one, unchecked. A view passes its base's `memory`."""
    result: Any = _torch.make_wrapper(
        ShardedTensor, spec.shape, spec.strides, spec.offset, None, spec.dtype, torch.strided, local.device
    )
    result._local = local
    result._spec = spec
    result._memory = Memory() if memory is None else memory
    return result


def unwrap(tensor: Tensor, like: Spec) -> Unwrapped:
    """The parts of a tensor, up to date for reading. A plain one counts as replicated on the mesh of `like`."""
    if not isinstance(tensor, ShardedTensor):
        return Unwrapped(tensor, spec_of_plain(like.context, tensor), Memory())
    tensor._memory.refresh()
    return Unwrapped(tensor._local, tensor._spec, tensor._memory)


def get_spec(tensor: ShardedTensor) -> Spec:
    """The tensor's spec, for other packages. This is a function because every attribute of the class is public."""
    return _torch.unwrapped(tensor)._spec  # type: ignore[attr-defined]


def get_memory(tensor: ShardedTensor) -> Memory:
    """The `Memory` that the tensor shares with its views. Whoever writes to its local tensor calls `written` on it."""
    return tensor._memory


def get_local(tensor: ShardedTensor) -> Tensor:
    """The local tensor itself, where `to_local` makes a new alias of it."""
    return tensor._local


def gives_local_part(node: Any) -> bool:
    """Whether a node of autograd's graph is that of a `to_local` which expects each rank to have its own gradient."""
    return hasattr(node, "local_gradient_spec") and REPLICATE not in node.local_gradient_spec.layout


def local_part_of(tensor: ShardedTensor, layout: Layout, gradient: Layout) -> Tensor:
    """As `redistribute` and `to_local`, but it also takes a sharded tensor that `torch.func.grad` has wrapped."""
    tensor = redistributed(tensor, layout)
    if isinstance(tensor, ShardedTensor) and not (torch.is_grad_enabled() and tensor.requires_grad):
        return tensor.to_local()
    return _ToLocal.apply(tensor, get_spec(tensor).laid_out(gradient))


def _from_local_in_graph(
    local: Tensor, mesh: DeviceMesh, recipes: Sequence[tuple[type, dict[str, Any]]]
) -> ShardedTensor:
    placements = [kind(**fields) for kind, fields in recipes]
    return FromLocal.apply(local, spec_of_stated_shards(local, context_of(_torch.real_object(mesh)), placements))


def redistributed(tensor: ShardedTensor, layout: Layout) -> ShardedTensor:
    """A differentiable copy in this layout, or the tensor itself if it has that layout already."""
    return tensor if get_spec(tensor).layout == layout else _Redistribute.apply(tensor, layout)


def replicated_on(context: MeshContext, whole: Tensor) -> ShardedTensor:
    """Wraps a plain tensor that is to be written to a part of a split model. It raises if the ranks' differ."""
    if not whole.is_meta:
        require_alike(context, [whole], "a plain tensor that is written to a split model must be the same on all ranks")
    return as_replicated(context, on_mesh_device(whole, context))


def as_replicated(context: MeshContext, whole: Tensor) -> ShardedTensor:
    """Wraps a plain tensor that all ranks are taken to have, so that it gets its whole gradient."""
    return FromLocal.apply(whole, spec_of_plain(context, whole).laid_out(replicated(context)))


def sharded_as(whole: Tensor, spec: Spec) -> ShardedTensor:
    """A copy of a plain tensor, in the layout of a part of a split model."""
    return _Redistribute.apply(replicated_on(spec.context, whole), without_partial(spec.layout))


def _gradient_for(grad: Tensor, spec: Spec) -> Any:
    """Redistributes a gradient to the layout of the tensor that it belongs to, whose spec is `spec`."""
    if not isinstance(_torch.unwrapped(grad), ShardedTensor):  # as autograd's own zeros are
        grad = FromLocal.apply(grad.clone(), spec.laid_out(replicated(spec.context)))
    with on_behalf_of("gradient"):
        return redistributed(grad, without_partial(spec.layout))  # type: ignore[arg-type]


def _gradient_layout_hook(owner: "weakref.ref[ShardedTensor]") -> Callable[[Tensor | None], Tensor | None]:
    """A hook that gives a leaf's gradient the leaf's own layout, as optimizers expect."""

    def hook(grad: Tensor | None) -> Tensor | None:
        tensor = owner()
        if grad is None or tensor is None:
            return grad
        laid_out = _gradient_for(grad, tensor._spec)
        # Autograd keeps as `.grad` what it takes to be unshared, and it cannot see what a compiled graph has shared.
        is_shared = isinstance(laid_out, ShardedTensor) and laid_out._memory.origin.has_hidden_views
        return laid_out.clone() if is_shared else laid_out

    return hook


@_torch.with_known_signature
class _Redistribute(torch.autograd.Function):
    """Copies a tensor to a layout, and its gradient back."""

    @staticmethod
    def forward(tensor: ShardedTensor, layout: Layout) -> ShardedTensor:
        spec = tensor._spec.laid_out(layout)
        return wrap(owned(unwrap(tensor, spec).redistributed(spec), tensor._local), spec)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.spec = get_spec(inputs[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _gradient_for(grad, ctx.spec), None


@_torch.with_known_signature
class _ToLocal(torch.autograd.Function):
    """Gives the local tensor, whose gradient is read as having the given spec."""

    @staticmethod
    def forward(tensor: ShardedTensor, gradient_spec: Spec) -> Tensor:
        tensor._memory.refresh()
        # A view of the input would be tracked as one, and its writes could not be replayed on the wrapper.
        return tensor._local.detach()

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.local_gradient_spec = inputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return FromLocal.apply(grad, ctx.local_gradient_spec), None


@_torch.with_known_signature
class FromLocal(torch.autograd.Function):
    """Wraps a local tensor whose spec all ranks already know, so that gradients flow back to it."""

    @staticmethod
    def forward(local: Tensor, spec: Spec) -> ShardedTensor:
        local = local.detach().resolve_conj().resolve_neg()
        is_as_specified = local.shape == spec.shape and local.stride() == spec.strides
        return wrap(local if is_as_specified else local.contiguous(), spec)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.spec = inputs[1]
        if ctx.needs_input_grad[0]:
            ctx.gradient_layout = gradient_layout(ctx.spec.layout)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        layout = ctx.gradient_layout
        return local_part_of(_gradient_for(grad, ctx.spec), layout, layout), None
