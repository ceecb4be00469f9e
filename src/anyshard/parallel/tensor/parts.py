"""Takes one rank's features out of a parameter or an activation."""

from typing import Any, NoReturn, cast

from torch import Tensor, nn

from anyshard import _torch
from anyshard.distributed import MeshContext
from anyshard.layout import Partial, total
from anyshard.parallel.tensor.mappings import copy_to_region
from anyshard.parallel.tensor.replicas import mark_as_per_rank
from anyshard.parallel.tensor.split import Split
from anyshard.tensor import ShardedTensor, get_spec, in_graph, local_part_of, take
from anyshard.tensor.rules import as_indices


class OwnFeatures:
    """This rank's side of a split."""

    def __init__(self, context: MeshContext, split: Split) -> None:
        self.context, self.split = context, split
        self.used, self.padded = split.used[context.rank], split.padded[context.rank]
        self.is_padded = self.padded.size != total(self.used)

    def part_of(self, parameter: Tensor, dim: int) -> Tensor:
        """This rank's features of a parameter, which the user may have replaced by any other of its shape."""
        return in_graph(_part_of, parameter, self.context, self.split, dim)

    def pad(self, part: Tensor, dim: int) -> Tensor:
        """A new tensor with this rank's features among the zeros that the code around them expects."""
        return in_graph(_padded, part, self.context, self.split, dim)

    def without_padding(self, padded: Tensor) -> Tensor:
        """The inverse of `pad`, along the last dim."""
        return in_graph(_without_padding, padded, self.context, self.split) if self.is_padded else padded


def _padded(part: Tensor, context: MeshContext, split: Split, dim: int) -> Tensor:
    padded, shape = split.padded[context.rank], list(part.shape)
    shape[dim] = padded.size
    return part.new_zeros(shape).index_copy(dim, as_indices(padded.real, part.device), part)


def _without_padding(padded: Tensor, context: MeshContext, split: Split) -> Tensor:
    return take(padded, -1, split.padded[context.rank].real)


def _part_of(parameter: Tensor, context: MeshContext, split: Split, dim: int) -> Tensor:
    sharded = _torch.unwrapped(parameter)
    spec = get_spec(sharded) if isinstance(sharded, ShardedTensor) else None
    if (size := (spec or parameter).shape[dim]) != split.size:
        raise RuntimeError(f"a layer that was split with {split.size} features now has {size}")
    if spec is None:
        return take(copy_to_region(parameter, context), dim, split.used[context.rank])
    if spec.context is not context:
        raise RuntimeError(f"a layer that was split over {context.mesh} has a parameter on another mesh")
    layout = (split.placement(dim),)
    if split.runs is not None:
        return local_part_of(cast(ShardedTensor, parameter), layout, layout)
    # Ranks share features, so each holds the whole parameter, and their gradients add up.
    return take(local_part_of(cast(ShardedTensor, parameter), layout, (Partial(),)), dim, split.used[context.rank])


def install_kernel(owner: nn.Module, name: str, kernel: nn.Module) -> None:
    """Gives a module a submodule that applies this rank's part of a weight, such as a quantized one."""
    owner.add_module(name, kernel.train(owner.training))
    mark_as_per_rank(kernel)
    vars(kernel)["state_dict"] = _KernelState(kernel)


def defer_state_dict_errors(model: nn.Module) -> None:
    """Lets `state_dict` return, with placeholders for the kernels. peft asks for all of it, and keeps the adapters."""
    for module in model.modules():
        if isinstance(state := vars(module).get("state_dict"), _KernelState):
            state.is_deferred = True


class _KernelState:
    """A kernel's `state_dict`. Its tensors are one rank's part, which must not be saved as if it were the whole."""

    def __init__(self, kernel: nn.Module) -> None:
        self.kernel, self.is_deferred = kernel, False

    def __call__(self, *, destination: Any = None, prefix: str = "", keep_vars: bool = False) -> Any:
        if keep_vars:  # as tracers ask
            return type(self.kernel).state_dict(self.kernel, destination=destination, prefix=prefix, keep_vars=True)
        if not self.is_deferred or destination is None:
            _refuse_state_dict()
        destination[f"{prefix}weight"] = StatePlaceholder()
        return destination


def _refuse_state_dict(*_: object) -> NoReturn:
    raise NotImplementedError(
        "a split quantized model has no state dict. Write a folder with `anyshard quantize`, which "
        "loads on any number of ranks"
    )


class StatePlaceholder:
    """Stands for a kernel in a state dict, and raises if it is read, copied or saved."""

    __getattr__ = __reduce_ex__ = _refuse_state_dict
