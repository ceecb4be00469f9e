"""Refuses adapters and hooks that are put on a split layer, where they would see one rank's features alone."""

from collections.abc import Sequence

from torch import nn

from anyshard._torch import has_hooks, member_tables


def guard_layers(model: nn.Module, names: Sequence[str]) -> None:
    getattr(model, "base_model", model).register_forward_pre_hook(_Guard(model, names))


class _Guard:
    def __init__(self, model: nn.Module, names: Sequence[str]) -> None:
        self._layers = []
        for name in names:
            owner, _, key = name.rpartition(".")
            children = member_tables(model.get_submodule(owner))[0]
            self._layers.append((name, children, key, children[key]))

    def __call__(self, module: nn.Module, args: object) -> None:
        for name, children, key, layer in self._layers:
            if children.get(key) is not layer or has_hooks(layer):
                raise RuntimeError(
                    f"{name} is split over ranks, so a hook or an adapter on it would see only this rank's features. "
                    "Put the hook on the module around it, or load the model with mesh=None"
                )
