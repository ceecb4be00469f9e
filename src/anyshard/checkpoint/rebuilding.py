"""Rebuilds a saved object from its structure and its stored tensors, filling the caller's `into` if given."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import increment_version

from anyshard._buffers import allocate
from anyshard.checkpoint.destinations import DestinationMatcher, Stored
from anyshard.checkpoint.structure import Leaf, decode, identity_of, is_stateful
from anyshard.layout import Selection
from anyshard.store.file_header import CheckpointError, Json, parsing
from anyshard.tensor import ShardedTensor, get_memory, get_spec

# Takes a stored tensor's name, a tensor to fill, and the indices to fill it from, or None for all of it.
ReadTensor = Callable[[str, Tensor, Selection | None], None]


class Loader:
    """Loads one object in three steps, whether it comes from a file, a stream or a directory.

    The constructor checks that `into` fits. `read` is then called for each stored tensor, and fills the tensors
    of `into`. Last, `result` updates its containers, modules and optimizers.
    """

    def __init__(
        self,
        source: str,
        structure: Json,
        stored: Mapping[str, Stored],
        into: Any,
        map_location: torch.device | str | None,
        *,
        records_ties: bool = True,
    ) -> None:
        """A source that does not record ties has a tied tensor under each of its names."""
        self._source = source
        self._stored = stored
        self._into = into
        self._leaves: dict[str, list[Leaf]] = {name: [] for name in stored}
        self._devices: dict[str, torch.device] = {}
        self._values: dict[str, Tensor] = {}  # new tensors, for the leaves that have no destination
        leaves: list[Leaf] = []
        forced_device = None if map_location is None else torch.device(map_location)
        with parsing(source, "structure"):
            self._saved = decode(structure, leaves)
            for leaf in leaves:
                self._leaves[leaf.name].append(leaf)
                if leaf.is_tensor:
                    self._devices[leaf.name] = forced_device or leaf.saved_device
        if into is not None:
            DestinationMatcher(source, stored, records_ties).fit(self._saved, into)

    @torch.no_grad()
    def read(self, name: str, read_tensor: ReadTensor) -> None:
        """Fills each destination of a stored tensor, and a new tensor if any of its leaves has no destination."""
        leaves = self._leaves[name]
        given = [leaf.destination for leaf in leaves if leaf.destination is not None]
        distinct = {identity_of(tensor): tensor for tensor in given}
        for tensor in distinct.values():
            if isinstance(tensor, ShardedTensor):
                read_tensor(name, tensor.to_local(), get_spec(tensor).selection)
                get_memory(tensor).written()
            else:
                with torch.inference_mode(tensor.is_inference()):
                    read_tensor(name, tensor.detach(), None)
            increment_version(tensor)
        # A tensor that no leaf names is read too, so that it is verified and a stream moves past it.
        if not leaves or len(given) < len(leaves):
            fresh = self._allocate(name)
            read_tensor(name, fresh, None)
            self._values[name] = fresh

    def _allocate(self, name: str) -> Tensor:
        stored = self._stored[name]
        device = self._devices.get(name, torch.device("cpu"))
        try:
            return allocate(stored.shape, stored.dtype, device)
        except (AssertionError, ImportError, RuntimeError) as error:  # each for some kind of missing device
            advice = "" if device.type == "cpu" else ' (map_location="cpu" loads it there)'
            raise CheckpointError(f"cannot make {name} of shape {stored.shape} on {device}{advice}: {error}") from None

    def result(self) -> Any:
        """Returns the loaded object. Call this once every stored tensor has been read."""
        return self._build(self._saved, self._into)

    def _build(self, saved: Any, into: Any) -> Any:
        if is_stateful(into):
            into.load_state_dict(self._build(saved, None))
            return into
        if isinstance(saved, Leaf):
            return self._build_leaf(saved)
        if isinstance(saved, dict):
            return self._build_dict(saved, into)
        if type(saved) in (list, tuple):
            return self._build_sequence(saved, into)
        return saved

    def _build_leaf(self, leaf: Leaf) -> Any:
        if leaf.destination is not None:
            return leaf.destination
        with parsing(self._source, "structure"):
            value = leaf.value(self._values[leaf.name])
        if leaf.tag == "parameter":  # so that ties come back as one object
            self._values[leaf.name] = value
        return value

    def _build_dict(self, saved: dict[Any, Any], into: Any) -> dict[Any, Any]:
        """Refills the caller's dict if there is one, or else the saved one, which has the right type and metadata."""
        is_given = isinstance(into, dict)
        built = {key: self._build(item, into.get(key) if is_given else None) for key, item in saved.items()}
        target = into if is_given else saved
        target.clear()
        for key, item in built.items():  # not `update`, which in a Counter adds
            target[key] = item
        return target

    def _build_sequence(self, saved: list[Any] | tuple[Any, ...], into: Any) -> list[Any] | tuple[Any, ...]:
        has_same_length = isinstance(into, (list, tuple)) and len(into) == len(saved)
        into_items = into if has_same_length else [None] * len(saved)
        items = [self._build(saved_item, into_item) for saved_item, into_item in zip(saved, into_items)]
        if isinstance(into, list):
            into[:] = items
            return into
        return type(saved)(items)
