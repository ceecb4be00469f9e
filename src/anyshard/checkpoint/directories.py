"""Sharded checkpoints: a file from each rank, under new names, and a manifest that is replaced last."""

import fcntl
import json
import os
import re
import secrets
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import prod
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor

from anyshard.checkpoint.atomic import TEMPORARY_NAMES, replacing
from anyshard.checkpoint.buffers import allocate, copyable, fingerprint
from anyshard.checkpoint.header import CheckpointError, dtype_name
from anyshard.checkpoint.loading import Loading, box_of
from anyshard.checkpoint.manifest import SHARD_NAMES, Manifest, Spread, as_box
from anyshard.checkpoint.readers import Box, FileReader
from anyshard.checkpoint.structure import Encoder, flat_structure
from anyshard.checkpoint.writer import Writer
from anyshard.comm import Alone, Ranks, everyone
from anyshard.layout import Partial, Replicate, intersect, positions, total, whole
from anyshard.rules import as_indices
from anyshard.tensor import ShardedTensor


def save_sharded(state: Any, directory: str | os.PathLike[str]) -> None:
    """Every rank calls this with the same structure, and writes its part to a directory that all can see.

    What several ranks hold is written once. Until the call ends, the directory's old checkpoint stays whole.
    """
    ranks, directory = everyone(), Path(directory)
    with ranks.together():
        encoded = Encoder(state)
    described = {name: f"{dtype_name(x.dtype)} {tuple(x.shape)}" for name, x in encoded.tensors.items()}
    ranks.require_same_entries("the state", described)
    parts = {name: _part(tensor) for name, tensor in encoded.tensors.items()}
    token = ranks.exchange(secrets.token_hex(8))[0]
    files = [f"anyshard-{token}-{rank}.safetensors" for rank in range(ranks.size)]
    tensors = _assign(encoded, parts, files, ranks)
    mine = {name: parts[name][0] for name, spread in tensors.items() if files[ranks.index] in spread.pieces}

    with ExitStack() as stack:
        with ranks.together():
            if ranks.index == 0:
                directory.mkdir(parents=True, exist_ok=True)
                stack.enter_context(_locked(directory, fcntl.LOCK_EX))
                _delete(directory, _leftovers(directory))
                stack.callback(lambda: _delete(directory, _leftovers(directory)))
        digest = None
        with ranks.together():
            if mine:
                writer = Writer(flat_structure(mine), mine)
                with replacing(directory / files[ranks.index]) as file:
                    digest = writer.write(file, (mine[name] for name in writer.names))
        digests = {file: each for file, each in zip(files, ranks.exchange(digest)) if each}
        outdated = []
        with ranks.together():
            if ranks.index == 0:
                if unseen := [file for file in digests if not (directory / file).is_file()]:
                    raise FileNotFoundError(
                        f"rank 0 cannot see {unseen[0]} in {directory}: all ranks need one shared directory"
                    )
                Manifest(encoded.structure, tensors, digests).write(directory)
                outdated = _leftovers(directory)
        # Freeing a file's blocks is a good part of a save, so the ranks share that too.
        outdated = ranks.exchange(outdated)[0]
        with ranks.together():
            _delete(directory, outdated[ranks.index :: ranks.size])
        with ranks.together():  # no rank goes on before the lock is free
            stack.close()


def _part(tensor: Tensor) -> tuple[Tensor, Box]:
    if not isinstance(tensor, ShardedTensor):
        return tensor, whole(tuple(tensor.shape))
    with torch.no_grad():
        tensor = tensor.redistribute([Replicate() if isinstance(p, Partial) else p for p in tensor.placements])
        return tensor.to_local(), box_of(tensor)


def _assign(
    encoded: Encoder, parts: dict[str, tuple[Tensor, Box]], files: list[str], ranks: Ranks | Alone
) -> dict[str, Spread]:
    """Gives each piece to the least loaded rank that holds it, or to the first if the copies differ."""
    holders: dict[tuple[str, str], list[int]] = defaultdict(list)
    for rank, boxes in enumerate(ranks.exchange({name: json.dumps(box) for name, (_, box) in parts.items()})):
        for piece in boxes.items():
            holders[piece].append(rank)
    shared = [name for (name, _), each in holders.items() if len(each) > 1 and ranks.index in each]
    prints, structures = zip(
        *ranks.exchange([{name: fingerprint([parts[name][0]]) for name in shared}, _without_devices(encoded.structure)])
    )
    differing = ["the plain values"] * (len(set(structures)) > 1)
    tensors, loads = (
        {name: Spread(x.dtype, tuple(x.shape), {}) for name, x in encoded.tensors.items()},
        [0] * len(files),
    )
    for (name, text), candidates in holders.items():
        if nbytes := prod(map(total, box := as_box(json.loads(text)))) * tensors[name].dtype.itemsize:
            are_equal = len({prints[rank].get(name) for rank in candidates}) == 1
            writer = min(candidates, key=loads.__getitem__) if are_equal else candidates[0]
            differing += [name] * (not are_equal)
            tensors[name].pieces[files[writer]] = box
            loads[writer] += nbytes
    for name, spread in tensors.items():
        try:
            spread.check()
        except ValueError:
            raise ValueError(f"{name} is sharded in different ways on different ranks") from None
    if differing:
        listed = ", ".join(differing[:5]) + f" and {len(differing) - 5} more" * (len(differing) > 5)
        warnings.warn(f"the ranks' copies differ, and only the first rank's is saved: {listed}", stacklevel=3)
    return tensors


def _without_devices(structure: Any) -> str:
    return xxhash.xxh3_64_hexdigest(re.sub(r'"cuda:\d+"', '"cuda"', json.dumps(structure)).encode())


@contextmanager
def _locked(directory: Path, mode: int) -> Iterator[None]:
    """Makes two jobs take turns, so that neither clears away files that the other needs."""
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, mode)
        yield
    finally:
        os.close(descriptor)


def _leftovers(directory: Path) -> list[str]:
    """The files of earlier saves that the manifest does not list."""
    try:
        kept = Manifest.read(directory).digests
    except FileNotFoundError:
        kept = {}
    except CheckpointError:  # then it cannot be told which shards matter
        return []
    ours = re.compile(f"{SHARD_NAMES}|{TEMPORARY_NAMES}")
    return sorted(name for name in os.listdir(directory) if ours.fullmatch(name) and name not in kept)


def _delete(directory: Path, names: list[str]) -> None:
    for name in names:
        (directory / name).unlink(missing_ok=True)


def load_sharded(
    directory: str | os.PathLike[str], into: Any = None, map_location: torch.device | str | None = None
) -> Any:
    """Loads on any ranks, mesh and split. Each rank reads the parts that its tensors in `into` hold.

    Tensors that `into` does not give come back whole and plain. In a process group, every rank calls this.
    """
    ranks, directory = everyone(), Path(directory)
    with ExitStack() as stack:
        with ranks.together():
            stack.enter_context(_locked(directory, fcntl.LOCK_SH))
            manifest = Manifest.read(directory)
            # Each rank has its own GPU, whichever the tensor was saved from.
            structure = json.loads(
                re.sub(r'"cuda:\d+", (true|false)\]', r'"cuda", \1]', json.dumps(manifest.structure))
            )
            loading = Loading(str(directory), structure, manifest.tensors, into, map_location)
        ranks.require_same(f"the checkpoint in {directory.name}", manifest.digests)
        readers: dict[str, FileReader] = {}

        def read(name: str, destination: Tensor, box: Box | None) -> None:
            spread = manifest.tensors[name]
            box = box or whole(spread.shape)
            for file, piece in spread.pieces.items():
                if all(common := [intersect(a, b) for a, b in zip(box, piece)]):
                    if file not in readers:
                        readers[file] = stack.enter_context(manifest.open(directory, file))
                    wanted, places = ([positions(*pair) for pair in zip(common, each)] for each in (piece, box))
                    _read_piece(readers[file], name, wanted, destination, places)

        with ranks.together():
            for name in manifest.tensors:
                loading.read(name, read)
    with ranks.together():
        return loading.result()


def _read_piece(reader: FileReader, name: str, wanted: Box, destination: Tensor, places: Box) -> None:
    if all(len(ranges) == 1 for ranges in places):
        reader.read(name, destination[tuple(slice(*ranges[0]) for ranges in places)], wanted)
        return
    reader.read(name, values := allocate(tuple(map(total, wanted)), destination.dtype), wanted)
    grid = torch.meshgrid([as_indices(ranges, destination.device) for ranges in places], indexing="ij")
    copyable(destination).index_put_(grid, copyable(values).to(destination.device))
