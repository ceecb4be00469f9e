"""Copies a part of a tensor out of the stored pieces that overlap it."""

import json
import re
import textwrap
import warnings
from collections.abc import Collection, Iterator
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from anyshard._buffers import allocate, copyable
from anyshard.checkpoint.background import Context
from anyshard.checkpoint.manifest import Manifest, ManifestEntry
from anyshard.checkpoint.paths import Place
from anyshard.checkpoint.readers import FileReader
from anyshard.checkpoint.structure import entries_of
from anyshard.layout import Selection, everything, positions_in, shape_of
from anyshard.store.file_header import Json
from anyshard.tensor.rules import put_box, take_box


def overlaps(entry: ManifestEntry, selection: Selection | None) -> Iterator[tuple[str, Selection, Selection]]:
    """Each piece that overlaps the selection, with where the overlap lies in that piece, and where in the selection."""
    wanted = selection or everything(entry.shape)
    for name, piece in entry.pieces.items():
        if all((held & each).total for held, each in zip(piece, wanted)):
            yield name, list(map(positions_in, piece, wanted)), list(map(positions_in, wanted, piece))


class DirectoryReader:
    """Has a sharded checkpoint's `structure` and `tensors`, and reads any part of those."""

    records_ties = True

    def __init__(
        self, directory: Place, wanted_keys: Collection[Any] | None, context: Context, cleanup: ExitStack
    ) -> None:
        """It leaves out the keys at the top that are not wanted. Files open on first use, and close with `cleanup`."""
        self._directory = directory
        self._manifest = manifest = Manifest.read(directory)
        self._cleanup = cleanup
        self._readers: dict[str, FileReader] = {}
        structure, self.tensors = manifest.structure, manifest.tensors
        saved_ranks = len(manifest.files_by_rank)
        if saved_ranks == context.size:
            structure, self.tensors = manifest.of_rank(context.rank)
        elif differing := manifest.differing:
            warnings.warn(
                f"{saved_ranks} ranks saved values of their own, so on {context.size} each gets the first one's: "
                f"{textwrap.shorten(', '.join(differing), 200)}",
                stacklevel=3,
            )
        self.structure = _on_own_gpu(structure)
        self.digests = manifest.digests
        if wanted_keys is not None:
            self.structure, names = entries_of(self.structure, wanted_keys)
            self.tensors = {name: each for name, each in self.tensors.items() if name in names}

    def read(self, name: str, destination: Tensor, selection: Selection | None) -> None:
        for file, in_piece, in_destination in overlaps(self.tensors[name], selection):
            if all(indices.is_one_range for indices in in_destination):
                self._reader_of(file).read_selection(name, take_box(destination, in_destination), in_piece)
            else:
                values = allocate(shape_of(in_piece), destination.dtype)
                self._reader_of(file).read_selection(name, values, in_piece)
                put_box(copyable(destination), in_destination, copyable(values).to(destination.device))

    def _reader_of(self, file: str) -> FileReader:
        if file not in self._readers:
            self._readers[file] = self._cleanup.enter_context(self._manifest.open(self._directory, file))
        return self._readers[file]


def _on_own_gpu(structure: Json) -> Json:
    """Drops the GPU index from each tensor's node, so that a rank loads to its own GPU and not to the saver's."""
    return json.loads(re.sub(r'"cuda:\d+", (true|false)\]', r'"cuda", \1]', json.dumps(structure)))
