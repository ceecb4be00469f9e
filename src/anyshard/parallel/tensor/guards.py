"""Refuses the uses of a split layer that could not give one process's result."""

import functools
import warnings
from collections.abc import Iterable, Sequence

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakTensorKeyDictionary

from anyshard._torch import has_hooks, hooks_around
from anyshard.parallel.tensor.region import Region

# Hooks from here know of the split, and do nothing for one token in inference unless attention weights are asked for.
_HARMLESS_HOOKS = ("anyshard.", "transformers.utils.output_capturing")
_replaced = WeakTensorKeyDictionary()  # gives each parameter's name


class LayerGuard:
    """A forward pre-hook for a sublayer, which refuses adapters and hooks on its split layers."""

    def __init__(self, sublayer: nn.Module, names: Sequence[str]) -> None:
        """`names` are the full names of those layers."""
        self._layers = {name: sublayer.get_submodule(_last_part(name)) for name in names}
        self._forwards = {name: layer.forward for name, layer in self._layers.items()}

    def __call__(self, sublayer: nn.Module, args: object) -> None:
        for name, layer in self._layers.items():
            if getattr(sublayer, _last_part(name)) is not layer or has_hooks(layer, self._forwards[name]):
                raise RuntimeError(
                    f"{name} is split over ranks, so a hook or an adapter on it would see only this rank's features. "
                    "Put the hook on the module around it, or load the model with mesh=None"
                )


class RegionGuard:
    """A forward pre-hook for a sublayer's other modules. In the region, one sees only this rank's features."""

    def __init__(self, region: Region, name: str, needs_style: bool) -> None:
        self._region, self._name, self._needs_style = region, name, needs_style

    def __call__(self, module: nn.Module, args: object) -> None:
        if not self._region.is_open:
            return
        if self._needs_style:
            raise RuntimeError(
                f"{self._name} runs between a sublayer's column and row layers, so its plan must give it a style"
            )
        if self._region.context.size > 1 and not all(map(is_harmless_hook, hooks_around(module))):
            warnings.warn(
                f"a hook on {_last_part(self._name)} of a split model sees only this rank's features. It gives one "
                "process's result only if it treats each feature on its own, and all alike",
                stacklevel=1,
            )


def is_harmless_hook(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith(_HARMLESS_HOOKS)


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def refuse_optimizers_of(parameters: Iterable[tuple[str, Tensor]]) -> None:
    """Takes the parameters that a split has replaced. An optimizer that still has them would silently skip them."""
    _watch_optimizers()
    for name, parameter in parameters:
        _replaced[parameter] = name


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_check_optimizer)


def _check_optimizer(optimizer: Optimizer, *_: object) -> None:
    for group in optimizer.param_groups if _replaced else ():
        for parameter in group["params"]:
            # One that gets gradients still serves another model.
            if parameter in _replaced and parameter.requires_grad and parameter.grad is None:
                raise RuntimeError(
                    f"the optimizer holds the {_replaced[parameter]} that parallelize has replaced: "
                    "make the optimizer after splitting the model"
                )
