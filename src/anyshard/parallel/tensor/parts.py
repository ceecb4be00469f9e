"""Takes one rank's features out of a parameter or an activation."""

import inspect
import traceback
from typing import Any

from torch import Tensor, nn

from anyshard.comm import MeshContext
from anyshard.layout import Partial, total
from anyshard.parallel.tensor.mappings import copy_to_region
from anyshard.parallel.tensor.replicas import mark_as_per_rank
from anyshard.parallel.tensor.split import Split
from anyshard.rules import as_indices
from anyshard.tensor import ShardedTensor, get_spec, redistributed, take


class OwnFeatures:
    """This rank's side of a split."""

    def __init__(self, context: MeshContext, split: Split) -> None:
        self.context, self.split = context, split
        self.used, self.padded = split.used[context.rank], split.padded[context.rank]
        self.is_padded = self.padded.size != total(self.used)
        self._fitting_specs: set[object] = set()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_fitting_specs": set()}

    def part_of(self, parameter: Tensor, dim: int) -> Tensor:
        """This rank's features of a parameter, which the user may have replaced by any other of its shape."""
        if not isinstance(parameter, ShardedTensor):
            self._check_size(parameter.shape[dim])
            return take(copy_to_region(parameter, self.context), dim, self.used)
        spec = get_spec(parameter)
        if spec not in self._fitting_specs:
            self._check_size(spec.shape[dim])
            if spec.context is not self.context:
                raise RuntimeError(f"a layer that was split over {self.context.mesh} has a parameter on another mesh")
            if spec.layout == (self.split.placement(dim),):
                self._fitting_specs.add(spec)
            parameter = redistributed(parameter, (self.split.placement(dim),))
        if self.split.runs is not None:
            return parameter.to_local()
        # Ranks share features, so each holds the whole parameter, and their gradients add up.
        return take(parameter.to_local(grad_placements=[Partial()]), dim, self.used)

    def pad(self, part: Tensor, dim: int) -> Tensor:
        """A new tensor with this rank's features among the zeros that the code around them expects."""
        shape = list(part.shape)
        shape[dim] = self.padded.size
        return part.new_zeros(shape).index_copy(dim, as_indices(self.padded.real, part.device), part)

    def _check_size(self, size: int) -> None:
        if size != self.split.size:
            raise RuntimeError(f"a layer that was split with {self.split.size} features now has {size}")


def install_kernel(owner: nn.Module, name: str, kernel: nn.Module) -> None:
    """Gives a module a submodule that applies this rank's part of a weight, such as a quantized one."""
    owner.add_module(name, kernel.train(owner.training))
    mark_as_per_rank(kernel)
    owner.register_state_dict_pre_hook(_refuse_state_dict)


def _refuse_state_dict(layer: nn.Module, prefix: str, keep_vars: bool) -> None:
    # peft asks for the whole state, and keeps only the adapters'.
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    if not keep_vars and not any(caller.startswith("peft.") for caller in callers):
        raise NotImplementedError(
            "a split quantized model has no state dict. Write a folder with `anyshard quantize`, which "
            "loads on any number of ranks"
        )
