"""The file that says which shard of a directory holds which part of each tensor."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from anyshard._buffers import dtype_named
from anyshard.checkpoint.files import load, save
from anyshard.checkpoint.paths import Place, uncached
from anyshard.checkpoint.readers import FileReader
from anyshard.checkpoint.selections import cover_once, from_json, is_valid, to_json
from anyshard.checkpoint.structure import Leaf, decode
from anyshard.layout import Selection, Shape, shape_of
from anyshard.store.file_header import CheckpointError, Json, checked_shape, dtype_name, is_quantized_dtype, parsing

# Version 2 added periodic indices, and 3 the values that differ between ranks. The lowest that will do is written.
VERSION = 3
NAME = "anyshard.manifest"
SHARD_NAMES = r"anyshard-[0-9a-f]{16}-[0-9]+\.safetensors"


@dataclass
class ManifestEntry:
    """Describes one tensor of a sharded checkpoint, and the indices of it that each file holds."""

    dtype: torch.dtype
    shape: Shape
    pieces: dict[str, Selection]  # by file
    # Where the ranks' copies of a piece differ: each later rank's file, with that of the piece that it stands for.
    variants: dict[str, str] = field(default_factory=dict)

    def check(self) -> None:
        """Raises ValueError unless the pieces cover the tensor exactly once."""
        for piece in self.pieces.values():
            if not all(is_valid(indices, size) for indices, size in zip(piece, self.shape, strict=True)):
                raise ValueError("a piece lies outside its tensor")
        if not cover_once(self.pieces.values(), self.shape):
            raise ValueError("the pieces of a tensor overlap, or leave a gap")
        if not set(self.variants.values()) <= self.pieces.keys() or self.variants.keys() & self.pieces.keys():
            raise ValueError("a rank's own copy stands for no piece")

    def as_saved_in(self, file: str) -> "ManifestEntry":
        """The tensor as it was on the rank that wrote this file."""
        first = self.variants.get(file)
        return replace(self, pieces={file if name == first else name: each for name, each in self.pieces.items()})


@dataclass
class Manifest:
    """Describes a sharded checkpoint: the saved structure, its tensors, and the files that hold them."""

    structure: Json
    tensors: dict[str, ManifestEntry]
    digests: dict[str, str]  # by file
    files_by_rank: list[str] = field(default_factory=list)  # stored only if the ranks differ
    structures_by_rank: list[Json] | None = None  # if their plain values differ

    @property
    def differing(self) -> list[str]:
        """What was not the same on all the ranks that held it."""
        names = [name for name, entry in self.tensors.items() if entry.variants]
        return ["the plain values", *names] if self.structures_by_rank else names

    def of_rank(self, rank: int) -> tuple[Json, dict[str, ManifestEntry]]:
        """The structure and the tensors that one rank saved, where the ranks differed."""
        tensors = {name: entry.as_saved_in(self.files_by_rank[rank]) for name, entry in self.tensors.items()}
        return self.structures_by_rank[rank] if self.structures_by_rank else self.structure, tensors

    def pieces_in(self, file: str) -> dict[str, Selection]:
        found = {name: entry.pieces.get(entry.variants.get(file, file)) for name, entry in self.tensors.items()}
        return {name: piece for name, piece in found.items() if piece is not None}

    def write(self, directory: Place) -> None:
        tensors = {
            name: [dtype_name(t.dtype), t.shape, {file: to_json(piece) for file, piece in t.pieces.items()}]
            for name, t in self.tensors.items()
        }
        content = {"structure": self.structure, "tensors": tensors, "files": self.digests}
        pieces = (piece for entry in self.tensors.values() for piece in entry.pieces.values())
        version = 2 if any(indices.is_periodic for piece in pieces for indices in piece) else 1
        if self.differing:
            version, variants = 3, {name: t.variants for name, t in self.tensors.items() if t.variants}
            content |= {"ranks": self.files_by_rank, "structures": self.structures_by_rank, "variants": variants}
        save({"version": version, "manifest": json.dumps(content).encode()}, directory / NAME)

    @staticmethod
    def read(directory: Place) -> "Manifest":
        path = uncached(directory / NAME)  # the one file of a directory that is ever replaced
        try:
            saved = load(path)
        except (FileNotFoundError, NotADirectoryError):
            raise FileNotFoundError(f"{directory} is not a sharded checkpoint: it has no {NAME}") from None
        with parsing(str(path), "content"):
            if saved["version"] > VERSION:
                raise CheckpointError(
                    f"{path} has version {saved['version']}, and this anyshard reads up to {VERSION}: upgrade it"
                )
            return _parse(json.loads(saved["manifest"]))

    def open(self, directory: Place, file: str) -> FileReader:
        """Opens one of the listed files, and checks that it is the one that this manifest was written with."""
        if not (directory / file).is_file():
            raise CheckpointError(f"{directory} lacks {file}, which its manifest lists")
        reader = FileReader(directory / file)
        expected = {name: (self.tensors[name].dtype, shape_of(piece)) for name, piece in self.pieces_in(file).items()}
        found = {name: (entry.dtype, entry.shape) for name, entry in reader.header.entries.items()}
        if reader.digest != self.digests[file] or found != expected or not reader.header.is_verified:
            reader.close()
            raise CheckpointError(f"{reader.source} is damaged, or belongs to another checkpoint")
        return reader


def _parse(content: dict[str, Any]) -> Manifest:
    """Builds a manifest from its JSON, and checks that it is consistent."""
    tensors = {}
    for name, (dtype, shape, pieces) in content["tensors"].items():
        tensors[name] = ManifestEntry(
            dtype_named(dtype), checked_shape(shape), {file: from_json(piece) for file, piece in pieces.items()}
        )
    for name, variants in content.get("variants", {}).items():
        tensors[name].variants = dict(variants)
    digests, ranks, structures = dict(content["files"]), list(content.get("ranks", [])), content.get("structures")
    if structures is not None and len(structures) != len(ranks):
        raise ValueError("it does not have a structure for each rank")
    for entry in tensors.values():
        entry.check()
        if not {*entry.pieces, *entry.variants} <= digests.keys() or is_quantized_dtype(entry.dtype):
            raise ValueError("a piece is in a file that is not listed, or of a dtype that is never stored")
    stray = [file for file in [*digests, *ranks] if not re.fullmatch(SHARD_NAMES, file)]
    if stray:
        raise ValueError(f"{stray[0]} is not the name of a shard")
    for structure in (content["structure"], *(structures or ())):
        decode(structure, leaves := list[Leaf]())
        if not all(leaf.name in tensors for leaf in leaves):
            raise ValueError("its structure names a tensor that it does not list")
    return Manifest(content["structure"], tensors, digests, ranks, structures)
