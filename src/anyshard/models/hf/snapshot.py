"""Notices changes to a decoder layer, after which its native form must be made again."""

from operator import attrgetter, is_
from typing import Any

from torch import Tensor, nn

from anyshard import _torch
from anyshard.models.hf.attention import config_of
from anyshard.tensor import ShardedTensor, get_local

_forward_of = attrgetter("forward")


class Snapshot:
    """A layer's submodules, tensors, numbers, config, hooks and `forward` functions, as they are now.

    `is_current` runs for each layer and token, so it compares flat lists with no Python loop.
    """

    def __init__(self, layer: nn.Module) -> None:
        modules = list(layer.modules())
        submodules = modules[1:]
        # Each entry is a dict and a key in it.
        entries = [(table, key) for each in modules for table in _torch.member_tables(each) for key in table]
        for each in submodules:
            entries.append((vars(each), "forward"))
            entries += [(vars(each), key) for key, value in vars(each).items() if _is_setting(key, value)]
        configs = {id(config): config for config in map(config_of, submodules) if config is not None}
        entries += [(vars(config), key) for config in configs.values() for key in vars(config)]
        self._tables: list[dict[str, Any]] = [table for table, _ in entries]
        self._keys = [key for _, key in entries]
        self._values = [table.get(key) for table, key in entries]

        tensors = [value for value in self._values if isinstance(value, Tensor)]
        self._sharded = [tensor for tensor in tensors if isinstance(tensor, ShardedTensor)]
        self._plain = [tensor for tensor in tensors if not isinstance(tensor, ShardedTensor)]
        self.classes = list({type(each) for each in modules})
        self.hook_tables = list(
            {id(table): table for each in submodules for table in _torch.hook_tables(each)}.values()
        )
        self._marks = self._current_marks()

    def is_current(self) -> bool:
        values = map(dict.get, self._tables, self._keys)
        return all(map(is_, values, self._values)) and self._marks == self._current_marks()

    def _current_marks(self) -> list[object]:
        # The native layer keeps the storages that it reads alive, so no other tensor can take one of their addresses.
        return [
            *map(len, self.hook_tables),
            *map(_forward_of, self.classes),
            *map(Tensor.data_ptr, self._plain),
            *map(Tensor.data_ptr, map(get_local, self._sharded)),
        ]


def _is_setting(name: str, value: object) -> bool:
    """Whether an attribute is a number, such as a scale, or an optional one that is not set, such as a soft cap."""
    return not name.startswith("_") and (value is None or type(value) in (int, float))
