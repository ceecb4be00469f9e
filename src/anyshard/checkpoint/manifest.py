"""The file that says which shard of a directory holds which part of each tensor."""

import json
import re
from dataclasses import dataclass
from itertools import combinations
from math import prod
from pathlib import Path
from typing import Any

import torch

from anyshard.checkpoint.files import load, save
from anyshard.checkpoint.header import CheckpointError, checked_shape, dtype_name, dtype_named, parsing
from anyshard.checkpoint.readers import FileReader
from anyshard.layout import Box, Shape, intersect, total

VERSION = 1
NAME = "anyshard.manifest"
SHARD_NAMES = r"anyshard-[0-9a-f]{16}-[0-9]+\.safetensors"


@dataclass
class ManifestEntry:
    """One tensor, in pieces that cover it exactly once."""

    dtype: torch.dtype
    shape: Shape
    pieces: dict[str, Box]  # by file

    def check(self) -> None:
        for box in self.pieces.values():
            for ranges, size in zip(box, self.shape, strict=True):
                edges = [0, *(edge for span in ranges for edge in span), size]
                if edges != sorted(edges) or not all(type(a) is type(b) is int and a < b for a, b in ranges):
                    raise ValueError("a piece lies outside its tensor")
        boxes = list(self.pieces.values())
        overlaps = any(all(map(intersect, a, b)) for a, b in combinations(boxes, 2))
        if overlaps or sum(prod(map(total, box)) for box in boxes) != prod(self.shape):
            raise ValueError("the pieces of a tensor overlap, or leave a gap")


@dataclass
class Manifest:
    structure: Any
    tensors: dict[str, ManifestEntry]
    digests: dict[str, str]  # by file

    def write(self, directory: Path) -> None:
        tensors = {name: [dtype_name(t.dtype), t.shape, t.pieces] for name, t in self.tensors.items()}
        text = json.dumps({"structure": self.structure, "tensors": tensors, "files": self.digests})
        save({"version": VERSION, "manifest": text.encode()}, directory / NAME)

    @staticmethod
    def read(directory: Path) -> "Manifest":
        if not (path := directory / NAME).is_file():
            raise FileNotFoundError(f"{directory} is not a sharded checkpoint: it has no {NAME}")
        saved = load(path)
        with parsing(str(path), "content"):
            if saved["version"] > VERSION:
                raise CheckpointError(
                    f"{path} has version {saved['version']}, and this anyshard reads up to {VERSION}: upgrade it"
                )
            content = json.loads(saved["manifest"])
            tensors = {
                name: ManifestEntry(
                    dtype_named(dtype), checked_shape(shape), {file: as_box(box) for file, box in pieces.items()}
                )
                for name, (dtype, shape, pieces) in content["tensors"].items()
            }
            files = dict(content["files"])
            for spread in tensors.values():
                spread.check()
                if not spread.pieces.keys() <= files.keys() or dtype_name(spread.dtype).startswith("q"):
                    raise ValueError("a piece is in a file that is not listed, or of a dtype that is never stored")
            if stray := [file for file in files if not re.fullmatch(SHARD_NAMES, file)]:
                raise ValueError(f"{stray[0]} is not the name of a shard")
            return Manifest(content["structure"], tensors, files)

    def open(self, directory: Path, file: str) -> FileReader:
        """A shard, if it is the one that this manifest was written with."""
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


def as_box(listed: Any) -> Box:
    return [[(start, stop) for start, stop in ranges] for ranges in listed]
