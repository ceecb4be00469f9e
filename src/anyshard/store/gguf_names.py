"""Finds the GGUF file that a name stands for, and the names of its other parts."""

import os
import re
from collections.abc import Iterable
from pathlib import Path

MAGIC = b"GGUF"
_PART = re.compile(r"(?P<stem>.*)-(?P<number>\d{5})-of-(?P<count>\d{5})\.gguf", re.DOTALL)
_NO_MODEL = re.compile(r"mmproj|(^|/)\.")
_MOST_NAMED = 30


def is_gguf_file(path: str | os.PathLike[str]) -> bool:
    """Some programs keep such files under other names."""
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        return os.fspath(path).endswith(".gguf") or file.read(len(MAGIC)) == MAGIC


def part_names(name: str) -> list[str]:
    """The names of all the parts of the model that this file belongs to."""
    if not (part := _PART.fullmatch(name)):
        return [name]
    return [
        f"{part['stem']}-{number:05d}-of-{part['count']}.gguf" for number in range(1, max(1, int(part["count"])) + 1)
    ]


def _model_files(names: Iterable[str]) -> list[str]:
    """The first part of each model among a repository's files. Hidden files and projectors of images are none."""
    files = (name for name in names if name.endswith(".gguf") and not _NO_MODEL.search(name))
    return sorted({part_names(name)[0] for name in files})


def choose_file(names: Iterable[str], wanted: str, place: str) -> str:
    """`wanted` is a file's name, or its last words, such as Q4_K_M."""
    files = _model_files(names)
    ending = re.compile(rf"(^|[-_./]){re.escape(wanted)}(-00001-of-\d{{5}})?\.gguf$", re.IGNORECASE)
    fitting = [name for name in files if name == part_names(wanted)[0]] or list(filter(ending.search, files))
    if len(fitting) > 1:
        raise ValueError(
            f"{place} has several files for {wanted!r}. Put one's name after the colon: {_listing(fitting)}"
        )
    if not fitting:
        raise FileNotFoundError(f"{place} has no GGUF file for {wanted!r}. It has {_listing(files) or 'none at all'}")
    return fitting[0]


def _listing(files: list[str]) -> str:
    return ", ".join(files[:_MOST_NAMED]) + (" and more" if len(files) > _MOST_NAMED else "")


def files_in(folder: Path) -> list[str]:
    """Named as on the hub. A GGUF model in several parts often has a folder of its own."""
    return [path.relative_to(folder).as_posix() for pattern in ("*", "*/*") for path in folder.glob(pattern)]
