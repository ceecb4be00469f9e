"""Reads a directory of torch.distributed.checkpoint. Its index is a pickle, of which no code is run."""

import io
import os
import pickle
import pickletools
import re
import zipfile
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from anyshard._buffers import copyable
from anyshard.checkpoint.manifest import NAME, ManifestEntry
from anyshard.checkpoint.paths import Place, open_to_read
from anyshard.checkpoint.pieces import overlaps
from anyshard.checkpoint.streams import Source
from anyshard.checkpoint.structure import Encoder, identity_of, require_keys
from anyshard.layout import Indices, Selection, shape_of
from anyshard.store.file_header import CheckpointError, checked_shape
from anyshard.tensor.rules import put_box, take_box

INDEX_NAME = ".metadata"


def is_dcp(directory: Place) -> bool:
    """DCP writes its index last, so a directory that has one is complete."""
    return not (directory / NAME).is_file() and (directory / INDEX_NAME).is_file()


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


def _unpickled(data: bytes) -> Any:
    """The unpickler takes as much memory as a damaged length or index says, so those are checked first."""
    for opcode, argument, _ in pickletools.genops(data):  # which raises at a length beyond the data
        if opcode.name.endswith("PUT") and int(argument or 0) > len(data):
            raise ValueError(f"it cannot hold {argument} objects")
    return _InertUnpickler(io.BytesIO(data)).load()


def _check_archive(data: bytes) -> None:
    """`torch.save` writes a zip archive, whose checksums `torch.load` ignores. They are 0 if they were turned off."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            if member.compress_type or member.external_attr:  # torch would not fill what is marked as a folder
                raise ValueError(f"{member.filename} is not stored as torch.save stores it")
            if member.CRC:
                archive.read(member)


class _Span(NamedTuple):
    """Where one value, or one piece of a tensor, is stored as `torch.save` writes it."""

    file: str
    offset: int
    length: int


class DcpDirectory:
    """Does for such a directory what a `DirectoryReader` does for one of ours."""

    records_ties = False

    def __init__(self, directory: Place, wanted_keys: Collection[Any] | None) -> None:
        self._directory = directory
        self.digests: dict[str, str] = {}
        self._spans: dict[tuple[str, str], _Span] = {}  # by the key, and a tensor's piece
        self._last: tuple[_Span | None, Any] = None, None
        with open_to_read(directory / INDEX_NAME) as file:
            data = file.read()
        with self._blaming(INDEX_NAME):
            index = _unpickled(data).state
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
        except FileNotFoundError as error:
            raise CheckpointError(f"{self._directory} lacks a file that its index lists: {error}") from None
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
            if not re.fullmatch(r"\w[\w.-]{0,254}", span.file):
                raise ValueError(f"{span.file!r} is not the name of one of its files")
            offsets = index.state.get("offset")
            self._spans[index.state["fqn"], "" if offsets is None else str(tuple(offsets))] = span

    def _load(self, key: str, piece: str) -> Any:
        with self._blaming(key):
            span = self._spans[key, piece]
            if self._last[0] != span:
                self._last = span, torch.load(io.BytesIO(self._bytes_of(span)), map_location="cpu", weights_only=True)
            return self._last[1]

    def _bytes_of(self, span: _Span) -> bytes:
        with open_to_read(self._directory / span.file) as file:
            if not 0 <= span.offset <= file.seek(0, os.SEEK_END) - span.length:
                raise ValueError(f"{span.file} is cut short")
            file.seek(span.offset)
            data = Source(file).read(span.length)
        _check_archive(data)
        return data

    def verify(self, share: slice) -> None:
        """Checks every byte of some of the stored values."""
        for (key, _), span in list(self._spans.items())[share]:
            with self._blaming(key):
                self._bytes_of(span)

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
