"""Decides which rank writes each piece of a sharded checkpoint."""

import json
import re
from math import prod
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from anyshard._buffers import fingerprint
from anyshard.checkpoint.manifest import Manifest, ManifestEntry
from anyshard.checkpoint.selections import checksum, from_json, to_json
from anyshard.checkpoint.structure import Encoder
from anyshard.distributed import MeshContext, SingleProcess
from anyshard.layout import Partial, Replicate, Selection, everything, shape_of
from anyshard.store.file_header import Json
from anyshard.tensor import ShardedTensor, get_spec


class Part(NamedTuple):
    """The values of a tensor that this rank holds, and where they lie in the whole tensor."""

    values: Tensor
    selection: Selection


class _Piece(NamedTuple):
    """One selection of one tensor, and all the ranks that hold a copy of it."""

    name: str
    selection: Selection
    holders: list[int]


def part_of(tensor: Tensor) -> Part:
    """Returns this rank's part of a tensor. A partial tensor is reduced first, so all its ranks must call this."""
    if not isinstance(tensor, ShardedTensor):
        return Part(tensor, everything(tensor.shape))
    with torch.no_grad():
        tensor = tensor.redistribute([Replicate() if isinstance(p, Partial) else p for p in tensor.placements])
        return Part(tensor.to_local(), get_spec(tensor).selection)


def assign(
    encoded: Encoder, parts: dict[str, Part], files: list[str], context: MeshContext | SingleProcess
) -> Manifest:
    """Gives each piece to the least loaded rank that holds it, or to each of them if their copies differ.

    `files` has each rank's file name. Every rank calls this, and gets the same manifest, with no digests.
    """
    pieces = _gather_pieces(parts, context)
    replicated = [piece.name for piece in pieces if len(piece.holders) > 1 and context.rank in piece.holders]
    own_fingerprints = {name: fingerprint([parts[name].values]) for name in replicated}
    gathered = context.all_gather_json([own_fingerprints, _hash_ignoring_gpu_index(encoded.structure)])
    fingerprints, structure_hashes = zip(*gathered)

    structures = context.all_gather_json(encoded.structure) if len(set(structure_hashes)) > 1 else None

    entries = {name: ManifestEntry(x.dtype, tuple(x.shape), {}) for name, x in encoded.tensors.items()}
    assigned_bytes = [0] * len(files)
    for name, selection, holders in pieces:
        nbytes = prod(shape_of(selection)) * entries[name].dtype.itemsize
        if not nbytes:
            continue
        copies_are_equal = len({fingerprints[rank].get(name) for rank in holders}) == 1
        writer, *others = [min(holders, key=lambda rank: assigned_bytes[rank])] if copies_are_equal else holders
        entries[name].pieces[files[writer]] = selection
        entries[name].variants.update({files[rank]: files[writer] for rank in others})
        for rank in (writer, *others):
            assigned_bytes[rank] += nbytes

    _check_coverage(entries)
    return Manifest(encoded.structure, entries, {}, files, structures)


def _gather_pieces(parts: dict[str, Part], context: MeshContext | SingleProcess) -> list[_Piece]:
    """Lists the distinct pieces that the ranks hold, in the same order on every rank."""
    pieces: dict[tuple[str, int], _Piece] = {}
    own = {name: to_json(part.selection) for name, part in parts.items()}
    for rank, listed in enumerate(context.all_gather_json(own)):
        for name, each in listed.items():
            selection = from_json(each)
            pieces.setdefault((name, checksum(selection)), _Piece(name, selection, [])).holders.append(rank)
    return list(pieces.values())


def _hash_ignoring_gpu_index(structure: Json) -> str:
    """Hashes a structure so that ranks which differ only in their GPU get the same result."""
    text = re.sub(r'"cuda:\d+"', '"cuda"', json.dumps(structure))
    return xxhash.xxh3_64_hexdigest(text.encode())


def _check_coverage(entries: dict[str, ManifestEntry]) -> None:
    for name, entry in entries.items():
        try:
            entry.check()
        except ValueError:
            raise ValueError(f"{name} is sharded in different ways on different ranks") from None
