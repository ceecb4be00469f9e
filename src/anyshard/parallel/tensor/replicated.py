"""Brings tensors that every rank holds whole into a region. Their gradients are summed over the ranks."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from anyshard.distributed import MeshContext
from anyshard.parallel.tensor.mappings import copy_to_region
from anyshard.parallel.tensor.parts import OwnFeatures
from anyshard.parallel.tensor.split import Split


def sum_gradients(module: nn.Module, context: MeshContext) -> None:
    """For a module inside a region that is the same for all features, such as a norm of each head."""
    _Substitutes(context, None, None).install(module)


def slice_parameters(sublayer: nn.Module, names: Sequence[str], context: MeshContext, split: Split) -> None:
    """Shows a sublayer's code only this rank's features of some parameters, which have them along their first dim."""
    _Substitutes(context, split, names).install(sublayer)


def scatter_output(module: nn.Module, context: MeshContext, split: Split | None) -> None:
    """Makes a module's whole output enter a region: this rank's features of it, or with no split all of them."""
    module.register_forward_pre_hook(_OutputEntry(context, split).before_call)


class _Entry:
    def __init__(self, context: MeshContext, split: Split | None) -> None:
        self._context, self._own = context, OwnFeatures(context, split) if split else None

    def of(self, whole: Tensor, dim: int) -> Tensor:
        if self._own is None:
            return copy_to_region(whole, self._context)
        return self._own.pad(self._own.part_of(whole, dim), dim)


class _OutputEntry(_Entry):
    """Comes after all of a module's other forward hooks, so that those see its whole output."""

    _hook: RemovableHandle | None = None

    def before_call(self, module: nn.Module, args: object) -> None:
        if self._hook:
            self._hook.remove()
        self._hook = module.register_forward_hook(self._of_output)

    def _of_output(self, module: nn.Module, args: object, output: Tensor) -> Tensor:
        return self.of(output, -1)


class _Substitutes(_Entry):
    """Hides parameters behind instance attributes for one call. A hook on a parameter would not survive a copy."""

    def __init__(self, context: MeshContext, split: Split | None, names: Sequence[str] | None) -> None:
        """Without `names`, it takes all of the module's parameters."""
        super().__init__(context, split)
        self._names = names

    def install(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self._substitute)
        module.register_forward_hook(self._restore, always_call=True)

    def _substitute(self, module: nn.Module, args: object) -> None:
        self._restore(module, args, None)  # Ctrl-C skips even a hook that is always called
        for owner, name in self._places(module):
            vars(owner)[name] = self.of(getattr(owner, name), 0)

    def _restore(self, module: nn.Module, args: object, output: object) -> None:
        for owner, name in self._places(module):
            vars(owner).pop(name, None)

    def _places(self, module: nn.Module) -> list[tuple[nn.Module, str]]:
        names = self._names or [name for name, _ in module.named_parameters(remove_duplicate=False)]
        paths = [name.rpartition(".") for name in names]
        return [(module.get_submodule(owner), name) for owner, _, name in paths]
