"""Refuses the uses of a split layer that could not give one process's result."""

import warnings
from collections.abc import Sequence
from functools import partial

from torch import nn

from anyshard._torch import hooks_around, own_hooks
from anyshard.parallel.tensor.low_rank import without_low_rank_terms
from anyshard.parallel.tensor.region import Region

# Hooks from here know of the split, and do nothing for one token in inference unless attention weights are asked for.
# LoRA's only pass on the adapters' names.
_HARMLESS_HOOKS = ("anyshard.", "transformers.utils.output_capturing", "peft.tuners.lora.model")


class LayerGuard:
    """A forward pre-hook for a sublayer, which refuses adapters and hooks on its split layers."""

    def __init__(self, sublayer: nn.Module, names: Sequence[str]) -> None:
        """`names` are the full names of those layers."""
        self._layers = {name: sublayer.get_submodule(_last_part(name)) for name in names}
        self._forwards = {name: layer.forward for name, layer in self._layers.items()}

    def __call__(self, sublayer: nn.Module, args: object) -> None:
        for name, layer in self._layers.items():
            member = getattr(sublayer, _last_part(name))
            is_replaced = without_low_rank_terms(member) is not layer or layer.forward is not self._forwards[name]
            if is_replaced or not all(map(is_harmless_hook, [*own_hooks(member), *own_hooks(layer)])):
                raise RuntimeError(
                    f"{name} is split over ranks, so a hook or an adapter on it would see only this rank's features. "
                    "Use peft's LoRA with it in target_modules, put the hook on the module around it, or load the "
                    "model with mesh=None"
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
    function = hook.func if isinstance(hook, partial) else hook
    return getattr(function, "__module__", "").startswith(_HARMLESS_HOOKS)


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
