"""Joins the headers of a model's GGUF files, of which a large one has several."""

from collections.abc import Callable
from pathlib import Path

from gguf.gguf_reader import READER_SUPPORTED_VERSIONS

from anyshard.convert.formats.gguf.gguf_header import Header, read_header
from anyshard.store.file_header import CheckpointError
from anyshard.store.gguf_names import MAGIC, part_names


def read_parts(name: str, find: Callable[[str], Path | None]) -> Header:
    """The first part's metadata, with the tensors of all. `find` gives the path of a part, if it exists."""
    names, whole = part_names(name), Header({}, {})
    for number, part_name in enumerate(names):
        if (path := find(part_name)) is None:
            raise FileNotFoundError(
                f"{part_name} does not exist" + (f", and {name} needs it" if part_name != name else "")
            )
        metadata, tensors = read_header(_checked_to_be_gguf(path))
        stated = metadata.get("split.no", 0), metadata.get("split.count") or 1
        if stated != (number, len(names)):
            raise CheckpointError(
                f"{path} is named as part {number + 1} of {len(names)}, but its split.no and split.count are {stated}. "
                "Parts must keep their names, as in model-00001-of-00002.gguf"
            )
        if twice := tensors.keys() & whole.tensors.keys():
            raise CheckpointError(f"{path} holds {min(twice)}, and so does an earlier part")
        whole = Header(whole.metadata or metadata, whole.tensors | tensors)
    if (due := whole.metadata.get("split.tensors.count", len(whole.tensors))) != len(whole.tensors):
        raise CheckpointError(f"the parts of {name} hold {len(whole.tensors)} tensors, and should hold {due}")
    return whole


def _checked_to_be_gguf(path: Path) -> Path:
    with open(path, "rb") as file:
        start = file.read(8)
    if not start.startswith(MAGIC):
        raise CheckpointError(
            f"{path} is not a GGUF file: " + (f"it starts with {start!r}" if start else "it is empty")
        )
    version = int.from_bytes(start[len(MAGIC) :], "little")
    if 0 < version < 256 and version not in READER_SUPPORTED_VERSIONS:  # any other is no version at all
        raise CheckpointError(f"{path} has GGUF version {version}, and only {READER_SUPPORTED_VERSIONS} can be read")
    return path
