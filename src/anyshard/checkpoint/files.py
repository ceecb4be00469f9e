"""Saves and loads one object, in one file or stream."""

import os
from contextlib import ExitStack, nullcontext
from typing import Any

import torch
from torch import Tensor

from anyshard._buffers import allocate, copyable
from anyshard.checkpoint.atomic import replacing
from anyshard.checkpoint.paths import Url, place_of
from anyshard.checkpoint.readers import FileReader, StreamReader
from anyshard.checkpoint.rebuilding import Loader
from anyshard.checkpoint.structure import Encoder, flat_structure
from anyshard.checkpoint.writer import Writer
from anyshard.layout import Selection
from anyshard.store.file_header import Header, Json
from anyshard.tensor import ShardedTensor, get_spec, take_box


def save(obj: Any, path_or_stream: Any) -> None:
    """Writes tensors and plain values, nested in any way, to a path, a URL, a socket or a binary file object.

    A path is replaced in one step. Modules and optimizers stand for their state dicts. Sharded tensors are
    gathered one at a time, so all their ranks must call this, and each writes what it was given.
    """
    encoded = Encoder(obj)
    writer = Writer(encoded.structure, encoded.tensors)
    tensors = [encoded.tensors[name] for name in writer.names]
    values = (_gathered(tensor) for tensor in tensors)  # lazy, so that they are gathered one at a time
    contexts = dict.fromkeys(get_spec(x).context for x in tensors if isinstance(x, ShardedTensor))
    with ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context.shared_errors())
        try:
            target = replacing(place_of(path_or_stream)) if _is_path(path_or_stream) else nullcontext(path_or_stream)
            with target as stream:
                writer.write(stream, values)
        except Exception:
            for _ in values:  # the other ranks are still gathering
                pass
            raise


def _gathered(tensor: Tensor) -> Tensor:
    if isinstance(tensor, ShardedTensor):
        return tensor.detach().full_tensor()  # type: ignore[attr-defined]
    return tensor


def load(path_or_stream: Any, into: Any = None, map_location: torch.device | str | None = None) -> Any:
    """Reads one saved object, or a plain safetensors file, and verifies every byte that has a checksum.

    `into` has the object's structure, and is filled in place. A stream that has ended cleanly raises EOFError,
    and damage raises CheckpointError.
    """
    if not _is_path(path_or_stream):
        return _load_stream(path_or_stream, into, map_location)
    place = place_of(path_or_stream, to_read=True)
    if place.is_dir():
        raise IsADirectoryError(f"{place} is a directory: a sharded checkpoint needs load_sharded")
    if not isinstance(place, Url) and not place.is_file():
        with open(place, "rb", buffering=0) as pipe:
            return _load_stream(pipe, into, map_location)
    with FileReader(place) as reader:
        loader = Loader(reader.source, _structure_of(reader.header), reader.header.entries, into, map_location)
        for name in reader.header.entries:
            loader.read(name, reader.read_selection)
    return loader.result()


def _is_path(target: object) -> bool:
    # fsspec's open local files are path-like too.
    return isinstance(target, (str, os.PathLike, Url)) and not hasattr(target, "read")


def _structure_of(header: Header) -> Json:
    """Returns the saved structure. A plain safetensors file has none, and loads as a dict of its tensors."""
    return header.structure[0] if header.structure else flat_structure(header.entries)


def _load_stream(stream: Any, into: Any, map_location: torch.device | str | None) -> Any:
    reader = StreamReader(stream)
    loader = Loader(reader.source, _structure_of(reader.header), reader.header.entries, into, map_location)
    for name in reader.header.entries:
        loader.read(name, _StreamedTensor(reader).read)
    reader.finish()
    return loader.result()


class _StreamedTensor:
    """The next tensor of a stream. Its bytes come only once, so it is kept to fill any further destinations."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader
        self._whole: Tensor | None = None

    def read(self, name: str, destination: Tensor, selection: Selection | None) -> None:
        if self._whole is None:
            shape = self._reader.header.entries[name].shape
            self._whole = destination if selection is None else allocate(shape, destination.dtype)
            self._reader.read_next(name, self._whole)
        if self._whole is not destination:
            copyable(destination).copy_(take_box(copyable(self._whole), selection or []))
