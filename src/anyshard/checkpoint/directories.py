"""Sharded checkpoints: a file from each rank, under new names, and a manifest that is replaced last."""

import json
import os
import re
import secrets
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyshard._buffers import allocate, copyable
from anyshard.checkpoint.assignment import assign, part_of
from anyshard.checkpoint.atomic import TEMPORARY_NAMES, replacing
from anyshard.checkpoint.header import CheckpointError, Json, dtype_name
from anyshard.checkpoint.loading import Loader
from anyshard.checkpoint.manifest import SHARD_NAMES, Manifest
from anyshard.checkpoint.paths import refuse_url, refuse_url_unless_local
from anyshard.checkpoint.readers import FileReader
from anyshard.checkpoint.staging import locked
from anyshard.checkpoint.structure import Encoder, flat_structure
from anyshard.checkpoint.writer import Writer
from anyshard.comm import world_context
from anyshard.layout import Box, intersect, local_positions, total, whole
from anyshard.rules import as_indices


def save_sharded(state: Any, directory: str | os.PathLike[str]) -> None:
    """Every rank calls this with the same structure, and writes its part to a directory that all can see.

    What several ranks hold is written once. Until the call ends, the directory's old checkpoint stays whole.
    """
    context = world_context()
    with context.shared_errors():
        refuse_url(directory)
        directory = Path(directory)
        encoded = Encoder(state)
    described = {name: f"{dtype_name(x.dtype)} {tuple(x.shape)}" for name, x in encoded.tensors.items()}
    context.require_same_entries("the state", described)
    parts = {name: part_of(tensor) for name, tensor in encoded.tensors.items()}
    token = context.all_gather_json(secrets.token_hex(8))[0]
    files = [f"anyshard-{token}-{rank}.safetensors" for rank in range(context.size)]
    own_file = files[context.rank]
    entries = assign(encoded, parts, files, context)
    own_pieces = {name: parts[name].values for name, entry in entries.items() if own_file in entry.pieces}

    with ExitStack() as cleanup:
        with context.shared_errors():
            if context.rank == 0:
                find_leftovers = _prepare_directory(directory, files, cleanup)

        with context.shared_errors():
            own_digest = _write_shard(directory / own_file, own_pieces) if own_pieces else None
        digests = {file: digest for file, digest in zip(files, context.all_gather_json(own_digest)) if digest}

        outdated = []
        with context.shared_errors():
            if context.rank == 0:
                _publish(Manifest(encoded.structure, entries, digests), directory)
                outdated = find_leftovers()

        # Freeing the old files' disk space is a good part of a save's time, so the ranks share that too.
        outdated = context.all_gather_json(outdated)[0]
        with context.shared_errors():
            _delete(directory, outdated[context.rank :: context.size])
        with context.shared_errors():  # no rank goes on before the lock is free
            cleanup.close()


def _prepare_directory(directory: Path, new_files: list[str], cleanup: ExitStack) -> Callable[[], list[str]]:
    """Creates and locks the directory, deletes its leftovers, and returns a function that finds them again.

    When `cleanup` closes, it deletes the leftovers once more and unlocks. After a failed save they are the new files.
    """
    directory.mkdir(parents=True, exist_ok=True)
    has_lock = cleanup.enter_context(locked(directory))
    old_files = _listed_shards(directory) or set()
    find_leftovers = partial(_leftovers, directory, {*new_files, *old_files}, has_lock)
    _delete(directory, find_leftovers())
    cleanup.callback(lambda: _delete(directory, find_leftovers()))
    return find_leftovers


def _write_shard(path: Path, pieces: dict[str, Tensor]) -> str:
    """Writes one rank's file, and returns its digest."""
    writer = Writer(flat_structure(pieces), pieces)
    with replacing(path) as file:
        return writer.write(file, (pieces[name] for name in writer.names))


def _publish(manifest: Manifest, directory: Path) -> None:
    """Makes the new files the directory's checkpoint, by replacing its manifest."""
    unseen = [file for file in manifest.digests if not (directory / file).is_file()]
    if unseen:
        raise FileNotFoundError(f"rank 0 cannot see {unseen[0]} in {directory}: all ranks need one shared directory")
    manifest.write(directory)


def _listed_shards(directory: Path) -> set[str] | None:
    """Returns the files that the directory's manifest lists, or None if the manifest is damaged."""
    try:
        return set(Manifest.read(directory).digests)
    except FileNotFoundError:
        return set()
    except CheckpointError:
        return None


def _leftovers(directory: Path, known: set[str], has_lock: bool) -> list[str]:
    """Returns the files that the manifest does not list, among the `known` ones of this save and the one it replaces.

    Files of other saves count too, unless a running job or a damaged manifest may need them.
    """
    listed = _listed_shards(directory)
    present = set(os.listdir(directory))
    if has_lock and listed is not None:
        candidates = {name for name in present if re.fullmatch(f"{SHARD_NAMES}|{TEMPORARY_NAMES}", name)}
    else:
        candidates = present & known
    return sorted(candidates - (listed or set()))


def _delete(directory: Path, names: list[str]) -> None:
    for name in names:
        (directory / name).unlink(missing_ok=True)


def load_sharded(
    directory: str | os.PathLike[str], into: Any = None, map_location: torch.device | str | None = None
) -> Any:
    """Loads on any ranks, mesh and split. Each rank reads the parts that its tensors in `into` hold.

    Tensors that `into` does not give come back whole and plain. In a process group, every rank calls this.
    """
    context = world_context()
    with ExitStack() as cleanup:
        with context.shared_errors():
            refuse_url_unless_local(directory)
            directory = Path(directory)
            cleanup.enter_context(locked(directory, shared=True))
            manifest = Manifest.read(directory)
            loader = Loader(str(directory), _on_own_gpu(manifest.structure), manifest.tensors, into, map_location)
        context.require_same(f"the checkpoint in {directory.name}", manifest.digests)
        reader = _DirectoryReader(directory, manifest, cleanup)
        with context.shared_errors():
            for name in manifest.tensors:
                loader.read(name, reader.read)
    with context.shared_errors():
        return loader.result()


def _on_own_gpu(structure: Json) -> Json:
    """Drops the GPU index from each tensor's node, so that a rank loads to its own GPU and not to the saver's."""
    return json.loads(re.sub(r'"cuda:\d+", (true|false)\]', r'"cuda", \1]', json.dumps(structure)))


class _DirectoryReader:
    """Reads any box of a tensor from the pieces that overlap it. Files open on first use, and close with `cleanup`."""

    def __init__(self, directory: Path, manifest: Manifest, cleanup: ExitStack) -> None:
        self._directory = directory
        self._manifest = manifest
        self._cleanup = cleanup
        self._readers: dict[str, FileReader] = {}

    def read(self, name: str, destination: Tensor, box: Box | None) -> None:
        entry = self._manifest.tensors[name]
        box = box or whole(entry.shape)
        for file, piece in entry.pieces.items():
            overlap = [intersect(wanted, held) for wanted, held in zip(box, piece)]
            if all(overlap):
                reader = self._reader_of(file)
                _read_piece(reader, name, _relative_to(piece, overlap), destination, _relative_to(box, overlap))

    def _reader_of(self, file: str) -> FileReader:
        if file not in self._readers:
            self._readers[file] = self._cleanup.enter_context(self._manifest.open(self._directory, file))
        return self._readers[file]


def _relative_to(outer: Box, inner: Box) -> Box:
    """Returns where `inner` lies in a tensor that holds just the elements of `outer`."""
    return [local_positions(inner_ranges, outer_ranges) for inner_ranges, outer_ranges in zip(inner, outer)]


def _read_piece(reader: FileReader, name: str, source_box: Box, destination: Tensor, destination_box: Box) -> None:
    """Copies a box of the piece that a file holds to a box of `destination`."""
    if all(len(ranges) == 1 for ranges in destination_box):
        slices = tuple(slice(*ranges[0]) for ranges in destination_box)
        reader.read(name, destination[slices], source_box)
        return
    # No view covers several ranges of a dim, so the values are read first and then scattered.
    values = allocate(tuple(map(total, source_box)), destination.dtype)
    reader.read(name, values, source_box)
    grid = torch.meshgrid([as_indices(ranges, destination.device) for ranges in destination_box], indexing="ij")
    copyable(destination).index_put_(grid, copyable(values).to(destination.device))
