"""Copies a box of a tensor out of the stored pieces that overlap it."""

from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor

from anyshard._buffers import allocate, copyable
from anyshard.checkpoint.manifest import Manifest, ManifestEntry
from anyshard.checkpoint.paths import Place
from anyshard.checkpoint.readers import FileReader
from anyshard.layout import Box, intersect, local_positions, total, whole
from anyshard.rules import as_indices


def overlaps(entry: ManifestEntry, box: Box) -> Iterator[tuple[str, Box, Box]]:
    """Each piece that overlaps the box, with where the overlap lies in that piece, and where in the box."""
    for name, piece in entry.pieces.items():
        overlap = [intersect(wanted, held) for wanted, held in zip(box, piece)]
        if all(overlap):
            yield name, _relative_to(piece, overlap), _relative_to(box, overlap)


def _relative_to(outer: Box, inner: Box) -> Box:
    """Returns where `inner` lies in a tensor that holds just the elements of `outer`."""
    return [local_positions(inner_ranges, outer_ranges) for inner_ranges, outer_ranges in zip(inner, outer)]


def _view_of(tensor: Tensor, box: Box) -> Tensor | None:
    """No view covers several ranges of a dim."""
    if any(len(ranges) != 1 for ranges in box):
        return None
    return tensor[tuple(slice(*ranges[0]) for ranges in box)]


def put_box(destination: Tensor, box: Box, values: Tensor) -> None:
    if (view := _view_of(destination, box)) is not None:
        view.copy_(values)
    else:
        grid = torch.meshgrid([as_indices(ranges, destination.device) for ranges in box], indexing="ij")
        copyable(destination).index_put_(grid, copyable(values).to(destination.device))


class DirectoryReader:
    """Reads any box of a sharded checkpoint's tensors. Files open on first use, and close with `cleanup`."""

    def __init__(self, directory: Place, manifest: Manifest, cleanup: ExitStack) -> None:
        self._directory = directory
        self._manifest = manifest
        self._cleanup = cleanup
        self._readers: dict[str, FileReader] = {}

    def read(self, name: str, destination: Tensor, box: Box | None) -> None:
        entry = self._manifest.tensors[name]
        for file, source_box, destination_box in overlaps(entry, box or whole(entry.shape)):
            if (view := _view_of(destination, destination_box)) is not None:
                self._reader_of(file).read(name, view, source_box)
            else:
                values = allocate(tuple(map(total, source_box)), destination.dtype)
                self._reader_of(file).read(name, values, source_box)
                put_box(destination, destination_box, values)

    def _reader_of(self, file: str) -> FileReader:
        if file not in self._readers:
            self._readers[file] = self._cleanup.enter_context(self._manifest.open(self._directory, file))
        return self._readers[file]
