"""The file that says which shard of a directory holds which part of each tensor."""

import json
import re
from dataclasses import dataclass
from itertools import chain, combinations
from math import prod
from typing import Any

import torch

from anyshard.checkpoint.files import load, save
from anyshard.checkpoint.header import (
    CheckpointError,
    Json,
    checked_shape,
    dtype_name,
    dtype_named,
    is_quantized_dtype,
    parsing,
)
from anyshard.checkpoint.paths import Place
from anyshard.checkpoint.readers import FileReader
from anyshard.layout import Box, Ranges, Shape, intersect, total

VERSION = 1
NAME = "anyshard.manifest"
SHARD_NAMES = r"anyshard-[0-9a-f]{16}-[0-9]+\.safetensors"


@dataclass
class ManifestEntry:
    """Describes one tensor of a sharded checkpoint, and the box of it that each file holds."""

    dtype: torch.dtype
    shape: Shape
    pieces: dict[str, Box]  # by file

    def check(self) -> None:
        """Raises ValueError unless the pieces cover the tensor exactly once."""
        for box in self.pieces.values():
            for ranges, size in zip(box, self.shape, strict=True):
                if not _are_valid_ranges(ranges, size):
                    raise ValueError("a piece lies outside its tensor")
        boxes = list(self.pieces.values())
        overlaps = any(all(map(intersect, a, b)) for a, b in combinations(boxes, 2))
        if overlaps or sum(prod(map(total, box)) for box in boxes) != prod(self.shape):
            raise ValueError("the pieces of a tensor overlap, or leave a gap")


@dataclass
class Manifest:
    """Describes a sharded checkpoint: the saved structure, its tensors, and the files that hold them."""

    structure: Json
    tensors: dict[str, ManifestEntry]
    digests: dict[str, str]  # by file

    def write(self, directory: Place) -> None:
        tensors = {name: [dtype_name(t.dtype), t.shape, t.pieces] for name, t in self.tensors.items()}
        text = json.dumps({"structure": self.structure, "tensors": tensors, "files": self.digests})
        save({"version": VERSION, "manifest": text.encode()}, directory / NAME)

    @staticmethod
    def read(directory: Place) -> "Manifest":
        path = directory / NAME
        if not path.is_file():
            raise FileNotFoundError(f"{directory} is not a sharded checkpoint: it has no {NAME}")
        saved = load(path)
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
        expected = {
            name: (t.dtype, tuple(map(total, t.pieces[file]))) for name, t in self.tensors.items() if file in t.pieces
        }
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
            dtype_named(dtype), checked_shape(shape), {file: as_box(box) for file, box in pieces.items()}
        )
    digests = dict(content["files"])
    for entry in tensors.values():
        entry.check()
        if not entry.pieces.keys() <= digests.keys() or is_quantized_dtype(entry.dtype):
            raise ValueError("a piece is in a file that is not listed, or of a dtype that is never stored")
    stray = [file for file in digests if not re.fullmatch(SHARD_NAMES, file)]
    if stray:
        raise ValueError(f"{stray[0]} is not the name of a shard")
    return Manifest(content["structure"], tensors, digests)


def _are_valid_ranges(ranges: Ranges, size: int) -> bool:
    """Whether ranges from a file are non-empty, ascending and disjoint ranges of integers within a dim of `size`."""
    edges = [0, *chain.from_iterable(ranges), size]
    if edges != sorted(edges):
        return False
    return all(type(start) is int and type(stop) is int and start < stop for start, stop in ranges)


def as_box(listed: list[list[list[int]]]) -> Box:
    """Converts a box from its JSON form, in which each range is a list."""
    return [[(start, stop) for start, stop in ranges] for ranges in listed]
