"""Reads a model's JSON files, within limits that are far above any real model's."""

import codecs
import json
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from anyshard.store.file_header import CheckpointError

_MAX_BYTES = 64 << 20
MAX_LAYERS = 2048
# By the end of their key: the numbers in a config for which transformers makes that many Python objects.
_MAX_COUNTS = {
    re.compile(r"(?<!per_)layers?$"): MAX_LAYERS,
    re.compile(r"experts$"): 1 << 16,
    re.compile(r"labels$"): 1 << 20,
}


def read_json(path: Path) -> dict[str, Any]:
    if (size := path.stat().st_size) > _MAX_BYTES:
        raise ValueError(f"{path} has {size:,} bytes, and the limit is {_MAX_BYTES:,}")
    try:
        content = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} holds a {type(content).__name__}, not a JSON object")
    return content


@contextmanager
def without_marks(folder: Path) -> Iterator[Path]:
    """The folder, or a stand-in whose settings lack the byte order mark, which transformers and peft do not expect."""
    marked = [path for path in folder.iterdir() if path.suffix in (".json", ".jinja") and _is_marked(path)]
    if not marked:
        yield folder
        return
    with tempfile.TemporaryDirectory() as stand_in:
        for path in folder.iterdir():
            if path in marked:
                Path(stand_in, path.name).write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
            else:
                Path(stand_in, path.name).symlink_to(path.absolute())
        yield Path(stand_in)


def _is_marked(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8


def check_counts(config: dict[str, Any], path: Path) -> None:
    for key, value in config.items():
        if isinstance(value, dict):
            check_counts(value, path)
        for pattern, limit in _MAX_COUNTS.items():
            if type(value) is int and value > limit and pattern.search(key):
                raise ValueError(f"{path} sets {key} to {value:,}, and the limit is {limit:,}")


@contextmanager
def blaming(file: object) -> Iterator[None]:
    """Names the file in whatever error its content causes inside another library."""
    try:
        yield
    except (CheckpointError, ImportError, MemoryError):
        raise
    except Exception as error:
        raise ValueError(f"{file} cannot be used: {type(error).__name__}: {' '.join(str(error).split())}") from error
