"""Decides which rank writes each piece of a sharded checkpoint."""

import json
import re
import warnings
from math import prod
from typing import NamedTuple

import torch
import xxhash
from torch import Tensor

from anyshard._buffers import fingerprint
from anyshard.checkpoint.header import Json
from anyshard.checkpoint.manifest import ManifestEntry
from anyshard.checkpoint.selections import checksum, from_json, to_json
from anyshard.checkpoint.structure import Encoder
from anyshard.comm import MeshContext, SingleProcess
from anyshard.layout import Partial, Replicate, Selection, everything, shape_of
from anyshard.tensor import ShardedTensor, get_spec

_MAX_NAMES_IN_WARNING = 5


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
) -> dict[str, ManifestEntry]:
    """Gives each piece to the least loaded rank that holds it, or to the first if the copies differ.

    `files` has each rank's file name. Every rank calls this, and gets the same entries for the manifest.
    """
    pieces = _gather_pieces(parts, context)
    replicated = [piece.name for piece in pieces if len(piece.holders) > 1 and context.rank in piece.holders]
    own_fingerprints = {name: fingerprint([parts[name].values]) for name in replicated}
    gathered = context.all_gather_json([own_fingerprints, _hash_ignoring_gpu_index(encoded.structure)])
    fingerprints, structure_hashes = zip(*gathered)

    differing = []
    if len(set(structure_hashes)) > 1:
        differing.append("the plain values")
    entries = {name: ManifestEntry(x.dtype, tuple(x.shape), {}) for name, x in encoded.tensors.items()}
    assigned_bytes = [0] * len(files)
    for name, selection, holders in pieces:
        nbytes = prod(shape_of(selection)) * entries[name].dtype.itemsize
        if not nbytes:
            continue
        copies_are_equal = len({fingerprints[rank].get(name) for rank in holders}) == 1
        if copies_are_equal:
            writer = min(holders, key=lambda rank: assigned_bytes[rank])
        else:
            writer = holders[0]
            differing.append(name)
        entries[name].pieces[files[writer]] = selection
        assigned_bytes[writer] += nbytes

    _check_coverage(entries)
    if differing:
        listed = _abbreviate(differing)
        warnings.warn(f"the ranks' copies differ, and only the first rank's is saved: {listed}", stacklevel=4)
    return entries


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


def _abbreviate(names: list[str]) -> str:
    text = ", ".join(names[:_MAX_NAMES_IN_WARNING])
    if len(names) > _MAX_NAMES_IN_WARNING:
        text += f" and {len(names) - _MAX_NAMES_IN_WARNING} more"
    return text
