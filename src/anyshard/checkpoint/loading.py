"""Joins a saved structure, the caller's `into`, and the stored tensors."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from anyshard._buffers import allocate
from anyshard.checkpoint.destinations import DestinationMatcher, Stored
from anyshard.checkpoint.header import CheckpointError, parsing
from anyshard.checkpoint.structure import Leaf, decode, identity_of, is_stateful
from anyshard.layout import Box
from anyshard.tensor import ShardedTensor, get_memory, get_spec

Read = Callable[[str, Tensor, Box | None], None]


class Loader:
    """Making one checks everything. `read` then fills tensors, and `result` touches the rest of `into`."""

    def __init__(
        self,
        source: str,
        structure: Any,
        stored: Mapping[str, Stored],
        into: Any,
        map_location: torch.device | str | None,
    ) -> None:
        self._source, self._stored, self._into = source, stored, into
        self._leaves: dict[str, list[Leaf]] = {name: [] for name in stored}
        self._devices: dict[str, torch.device] = {}
        self._values: dict[str, Any] = {}
        leaves: list[Leaf] = []
        forced = None if map_location is None else torch.device(map_location)
        with parsing(source, "structure"):
            self._saved = decode(structure, leaves)
            for leaf in leaves:
                self._leaves[leaf.name].append(leaf)
                if leaf.is_tensor:
                    self._devices[leaf.name] = forced or torch.device(leaf.details[0])
        if into is not None:
            DestinationMatcher(source, stored).fit(self._saved, into)

    @torch.no_grad()
    def read(self, name: str, read: Read) -> None:
        """Calls `read` for each place that the stored tensor must fill, or once if there is none."""
        leaves = self._leaves[name]
        places = {identity_of(leaf.destination): leaf.destination for leaf in leaves if leaf.destination is not None}
        for tensor in places.values():
            if isinstance(tensor, ShardedTensor):
                read(name, tensor.to_local(), get_spec(tensor).box)
                get_memory(tensor).written()
            else:
                with torch.inference_mode(tensor.is_inference()):
                    read(name, tensor.detach(), None)
            increment_version(tensor)
        if not places or any(leaf.destination is None for leaf in leaves):
            read(name, fresh := self._allocate(name), None)
            self._values[name] = fresh

    def _allocate(self, name: str) -> Tensor:
        stored, device = self._stored[name], self._devices.get(name, torch.device("cpu"))
        try:
            return allocate(stored.shape, stored.dtype, device)
        except (RuntimeError, AssertionError) as error:
            advice = "" if device.type == "cpu" else ' (map_location="cpu" loads it there)'
            raise CheckpointError(f"cannot make {name} of shape {stored.shape} on {device}{advice}: {error}") from None

    def result(self) -> Any:
        return self._build(self._saved, self._into)

    def _build(self, saved: Any, into: Any) -> Any:
        if is_stateful(into):
            into.load_state_dict(self._build(saved, None))
            return into
        if isinstance(saved, Leaf):
            if saved.destination is not None:
                return saved.destination
            with parsing(self._source, "structure"):
                value = saved.value(self._values[saved.name])
            if saved.is_tensor and saved.tag == "parameter":  # so that ties come back as one object
                self._values[saved.name] = value
            return value
        if isinstance(saved, dict):
            is_paired = isinstance(into, dict)
            built = {key: self._build(item, into.get(key) if is_paired else None) for key, item in saved.items()}
            target = into if is_paired else saved
            target.clear()
            for key, item in built.items():
                target[key] = item
            return target
        if type(saved) in (list, tuple):
            partners = into if isinstance(into, (list, tuple)) and len(into) == len(saved) else [None] * len(saved)
            items = [self._build(*pair) for pair in zip(saved, partners)]
            if isinstance(into, list):
                into[:] = items
                return into
            return type(saved)(items)
        return saved
