"""Refuses adapters and hooks that are put on a split layer, where they would see one rank's features alone."""

from collections.abc import Sequence

from torch import nn

from anyshard._torch import has_hooks


class LayerGuard:
    """A forward pre-hook for a sublayer. `names` are the full names of its split layers."""

    def __init__(self, sublayer: nn.Module, names: Sequence[str]) -> None:
        self._layers = {name: sublayer.get_submodule(_last_part(name)) for name in names}

    def __call__(self, sublayer: nn.Module, args: object) -> None:
        for name, layer in self._layers.items():
            if getattr(sublayer, _last_part(name)) is not layer or has_hooks(layer):
                raise RuntimeError(
                    f"{name} is split over ranks, so a hook or an adapter on it would see only this rank's features. "
                    "Put the hook on the module around it, or load the model with mesh=None"
                )


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]
