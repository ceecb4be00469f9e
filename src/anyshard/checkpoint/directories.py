"""Sharded checkpoints: a file from each rank, under new names, and a manifest that is replaced last."""

import json
import os
import re
import secrets
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyshard._buffers import allocate, copyable
from anyshard.checkpoint.assignment import assign, part_of
from anyshard.checkpoint.atomic import TEMPORARY_NAMES, replacing
from anyshard.checkpoint.header import CheckpointError, dtype_name
from anyshard.checkpoint.loading import Loader
from anyshard.checkpoint.manifest import SHARD_NAMES, Manifest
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
    context, directory = world_context(), Path(directory)
    with context.shared_errors():
        encoded = Encoder(state)
    described = {name: f"{dtype_name(x.dtype)} {tuple(x.shape)}" for name, x in encoded.tensors.items()}
    context.require_same_entries("the state", described)
    parts = {name: part_of(tensor) for name, tensor in encoded.tensors.items()}
    token = context.all_gather_json(secrets.token_hex(8))[0]
    files = [f"anyshard-{token}-{rank}.safetensors" for rank in range(context.size)]
    tensors = assign(encoded, parts, files, context)
    mine = {name: parts[name][0] for name, spread in tensors.items() if files[context.rank] in spread.pieces}

    with ExitStack() as stack:
        with context.shared_errors():
            if context.rank == 0:
                directory.mkdir(parents=True, exist_ok=True)
                is_alone = stack.enter_context(locked(directory))
                leftovers = partial(_leftovers, directory, {*files, *(_listed(directory) or ())}, is_alone)
                _delete(directory, leftovers())
                stack.callback(lambda: _delete(directory, leftovers()))
        digest = None
        with context.shared_errors():
            if mine:
                writer = Writer(flat_structure(mine), mine)
                with replacing(directory / files[context.rank]) as file:
                    digest = writer.write(file, (mine[name] for name in writer.names))
        digests = {file: each for file, each in zip(files, context.all_gather_json(digest)) if each}
        outdated = []
        with context.shared_errors():
            if context.rank == 0:
                if unseen := [file for file in digests if not (directory / file).is_file()]:
                    raise FileNotFoundError(
                        f"rank 0 cannot see {unseen[0]} in {directory}: all ranks need one shared directory"
                    )
                Manifest(encoded.structure, tensors, digests).write(directory)
                outdated = leftovers()
        # Freeing a file's blocks is a good part of a save, so the ranks share that too.
        outdated = context.all_gather_json(outdated)[0]
        with context.shared_errors():
            _delete(directory, outdated[context.rank :: context.size])
        with context.shared_errors():  # no rank goes on before the lock is free
            stack.close()


def _listed(directory: Path) -> set[str] | None:
    """The shards of the directory's checkpoint, or None if its manifest is damaged."""
    try:
        return set(Manifest.read(directory).digests)
    except FileNotFoundError:
        return set()
    except CheckpointError:
        return None


def _leftovers(directory: Path, known: set[str], is_alone: bool) -> list[str]:
    """The files that the manifest does not list, among the `known` ones of this save and the one it replaces.

    Those of other saves count too, unless a running job or a damaged manifest may need them.
    """
    kept, names = _listed(directory), set(os.listdir(directory))
    if is_alone and kept is not None:
        known = {name for name in names if re.fullmatch(f"{SHARD_NAMES}|{TEMPORARY_NAMES}", name)}
    return sorted(names & known - (kept or set()))


def _delete(directory: Path, names: list[str]) -> None:
    for name in names:
        (directory / name).unlink(missing_ok=True)


def load_sharded(
    directory: str | os.PathLike[str], into: Any = None, map_location: torch.device | str | None = None
) -> Any:
    """Loads on any ranks, mesh and split. Each rank reads the parts that its tensors in `into` hold.

    Tensors that `into` does not give come back whole and plain. In a process group, every rank calls this.
    """
    context, directory = world_context(), Path(directory)
    with ExitStack() as stack:
        with context.shared_errors():
            stack.enter_context(locked(directory, shared=True))
            manifest = Manifest.read(directory)
            # Each rank has its own GPU, whichever the tensor was saved from.
            structure = json.loads(
                re.sub(r'"cuda:\d+", (true|false)\]', r'"cuda", \1]', json.dumps(manifest.structure))
            )
            loading = Loader(str(directory), structure, manifest.tensors, into, map_location)
        context.require_same(f"the checkpoint in {directory.name}", manifest.digests)
        readers: dict[str, FileReader] = {}

        def read(name: str, destination: Tensor, box: Box | None) -> None:
            spread = manifest.tensors[name]
            box = box or whole(spread.shape)
            for file, piece in spread.pieces.items():
                if all(common := [intersect(a, b) for a, b in zip(box, piece)]):
                    if file not in readers:
                        readers[file] = stack.enter_context(manifest.open(directory, file))
                    wanted, places = ([local_positions(*pair) for pair in zip(common, each)] for each in (piece, box))
                    _read_piece(readers[file], name, wanted, destination, places)

        with context.shared_errors():
            for name in manifest.tensors:
                loading.read(name, read)
    with context.shared_errors():
        return loading.result()


def _read_piece(reader: FileReader, name: str, wanted: Box, destination: Tensor, places: Box) -> None:
    if all(len(ranges) == 1 for ranges in places):
        reader.read(name, destination[tuple(slice(*ranges[0]) for ranges in places)], wanted)
        return
    reader.read(name, values := allocate(tuple(map(total, wanted)), destination.dtype), wanted)
    grid = torch.meshgrid([as_indices(ranges, destination.device) for ranges in places], indexing="ij")
    copyable(destination).index_put_(grid, copyable(values).to(destination.device))
