"""Reads a directory of torch.distributed.checkpoint. Its index is a pickle, of which no code is run."""

import io
import pickle
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard._buffers import copyable
from anyshard.checkpoint.header import CheckpointError, checked_shape
from anyshard.checkpoint.manifest import ManifestEntry
from anyshard.checkpoint.paths import Place, open_to_read
from anyshard.checkpoint.pieces import overlaps
from anyshard.checkpoint.streams import Source
from anyshard.checkpoint.structure import Encoder, identity_of, require_keys
from anyshard.layout import Indices, Selection, shape_of
from anyshard.rules import put_box, take_box

INDEX_NAME = ".metadata"


class _Inert:
    """Stands for every class and function that the pickle names. It keeps the state that it is given, and no more."""

    state: Any = None

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and isinstance(vars(torch).get(name), torch.dtype):
            return vars(torch)[name]
        return tuple if (module, name) == ("torch", "Size") else type("Inert", (_Inert,), {})


class _Span(NamedTuple):
    """Where one value, or one piece of a tensor, is stored as `torch.save` writes it."""

    file: str
    offset: int
    length: int


class DcpDirectory:
    """Describes the directory as a manifest does, with its `structure` and `tensors`, and reads any part of those."""

    def __init__(self, directory: Place, wanted_keys: Collection[Any] | None) -> None:
        """It leaves out the keys at the top that are not wanted, if some are."""
        self._directory = directory
        self._spans: dict[tuple[str, str], _Span] = {}  # by the key, and a tensor's piece
        self._last: tuple[_Span | None, Any] = None, None
        with open_to_read(directory / INDEX_NAME) as file:
            data = file.read()
        with self._blaming(INDEX_NAME):
            index = _InertUnpickler(io.BytesIO(data)).load().state
            self._read_spans(index["storage_data"])
            paths = {key: (index.get("planner_data") or {}).get(key, (key,)) for key in index["state_dict_metadata"]}
            states = {key: each.state or {} for key, each in index["state_dict_metadata"].items()}
            keys = [key for key, path in paths.items() if wanted_keys is None or path[0] in wanted_keys]
            require_keys(wanted_keys or (), [path[0] for path in paths.values()])
            entries = {key: _entry_of(states[key]) for key in keys if "chunks" in states[key]}
            # These take no memory. The encoder names them, and finds their places in the structure.
            stand_ins = {key: torch.empty((), dtype=each.dtype).expand(each.shape) for key, each in entries.items()}
            nested: dict[Any, Any] = {}
            for key in keys:
                _put_at(nested, paths[key], stand_ins[key] if key in entries else self._load(key, ""))
            encoded = Encoder(_restored(nested))
            key_of = {identity_of(tensor): key for key, tensor in stand_ins.items()}
            self._keys = {name: key_of[identity_of(tensor)] for name, tensor in encoded.tensors.items()}
        self.structure = encoded.structure
        self.tensors = {name: entries[key] for name, key in self._keys.items()}

    @contextmanager
    def _blaming(self, what: str) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, OSError):
            raise
        except Exception as error:  # a damaged pickle can raise almost anything
            problem = f"{type(error).__name__}: {error}"
            raise CheckpointError(f"cannot read {what} of the DCP directory {self._directory}: {problem}") from None

    def _read_spans(self, storage: dict[_Inert, _Inert]) -> None:
        for index, info in storage.items():
            span = _Span(info.state["relative_path"], info.state["offset"], info.state["length"])
            if info.state.get("transform_descriptors"):
                raise ValueError("it was saved with an extension, such as compression")
            if "/" in span.file:
                raise ValueError(f"{span.file} lies outside it")
            offsets = index.state.get("offset")
            self._spans[index.state["fqn"], "" if offsets is None else str(tuple(offsets))] = span

    def _load(self, key: str, piece: str) -> Any:
        with self._blaming(key):
            span = self._spans[key, piece]
            if self._last[0] != span:
                with open_to_read(self._directory / span.file) as file:
                    file.seek(span.offset)
                    data = Source(file).read(span.length)
                self._last = span, torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
            return self._last[1]

    def read(self, name: str, destination: Tensor, selection: Selection | None) -> None:
        entry, key = self.tensors[name], self._keys[name]
        for piece, in_piece, in_destination in overlaps(entry, selection):
            values = self._load(key, piece)
            expected = entry.dtype, shape_of(entry.pieces[piece])
            if not isinstance(values, Tensor) or (values.dtype, values.shape) != expected:
                raise CheckpointError(f"{self._directory} is damaged: a piece of {key} is not what its index says")
            part = take_box(copyable(values.detach()), in_piece)
            put_box(copyable(destination), in_destination, part.to(destination.device))


def _entry_of(state: dict[str, Any]) -> ManifestEntry:
    """Its pieces are named by their offsets."""
    pieces: dict[str, Selection] = {}
    for chunk in state["chunks"]:
        offsets, sizes = chunk.state["offsets"], chunk.state["sizes"]
        if all(sizes):
            pieces[str(tuple(offsets))] = [
                Indices.of_slice(start, start + size) for start, size in zip(offsets, sizes, strict=True)
            ]
    entry = ManifestEntry(state["properties"].state[0], checked_shape(list(state["size"])), pieces)
    entry.check()
    return entry


def _put_at(nested: dict[Any, Any], path: tuple[Any, ...], value: Any) -> None:
    for key in path[:-1]:
        nested = nested.setdefault(key, {})
    nested[path[-1]] = value


def _restored(nested: Any) -> Any:
    """Undoes what DCP's paths lose. Whole numbers in them stand for the places of a list."""
    if not isinstance(nested, dict):
        return nested
    if nested and set(nested) == set(range(len(nested))):
        return [_restored(nested[place]) for place in range(len(nested))]
    if nested.keys() == {"state", "param_groups"}:  # of an optimizer, whose indices DCP has turned into text
        groups = _restored(nested["param_groups"])
        indices = {str(index): index for group in groups for index in group["params"]}
        state = {indices.get(key, key): _restored(value) for key, value in nested["state"].items()}
        return {"state": state, "param_groups": groups}
    return {key: _restored(value) for key, value in nested.items()}
