"""Finds a model's files, in a folder or on the hub, and tells one version of them from another."""

import os
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from anyshard.store.gguf_names import choose_file, files_in, is_gguf_file, part_names

if TYPE_CHECKING:
    from anyshard.store.hub import HubRepository


# pathlib leaves one slash of the two.
URL_PATTERN = re.compile(r"[A-Za-z][A-Za-z0-9+.:-]+:/")


def refuse_url(path: str | os.PathLike[str]) -> None:
    if URL_PATTERN.match(os.fsdecode(path)):
        raise ValueError(f"{path} is a URL, and a model's folder must be a path")


def refuse_url_unless_local(path: str | os.PathLike[str]) -> None:
    """For reading, which goes on for a local folder of such a name."""
    if not os.path.exists(path):
        refuse_url(path)


# Not a name that transformers knows, or it would load such a folder with random linear layers.
QUANTIZED_INDEX = "anyshard.json"
QUANTIZED_VERSION = 4


class ModelFiles:
    """A local folder, or a repository on the hub whose files are downloaded as they are asked for."""

    def __init__(self, name_or_path: str | os.PathLike[str], revision: str | None = None) -> None:
        self.name = os.path.expanduser(os.fspath(name_or_path))
        refuse_url_unless_local(self.name)
        if os.path.isfile(self.name):
            raise NotADirectoryError(f"{self.name} is a file, and not a GGUF one: give the model's folder")
        self.is_local = os.path.isdir(self.name)
        if self.is_local and revision is not None:
            raise ValueError(f"{self.name} is a folder, and only a model on the hub has a revision")
        self._revision = revision

    @cached_property
    def hub(self) -> "HubRepository":
        from anyshard.store.hub import HubRepository  # whose imports take longer than a local model does to start

        return HubRepository(self.name, self._revision)

    def location(self) -> str:
        return os.path.realpath(self.name) if self.is_local else f"{self.name}@{self._revision or 'main'}"

    def version(self) -> object:
        """Plain data that changes whenever one of the files does."""
        if not self.is_local:
            return self.hub.commit()
        paths = [*Path(self.name).glob("[!.]*"), *Path(self.name).glob("additional_chat_templates/*")]
        return {path.name: _status_of(path) for path in sorted(paths) if path.is_file()}

    def find(self, filename: str) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        if not self.is_local:
            return self.hub.download(filename)
        path = Path(self.name, filename)
        if path.is_symlink() and not path.exists():
            raise FileNotFoundError(f"{path} is a link to {path.readlink()}, which does not exist")
        return path if path.is_file() else None

    def list_files(self) -> list[str]:
        return files_in(Path(self.name)) if self.is_local else self.hub.list_files()

    def find_listed(self, filenames: list[str]) -> list[Path]:
        """The paths of files that an index or the config names. They must all be there, in the folder itself."""
        found = {name: self.find(name) if Path(name).name == name else None for name in filenames}
        if missing := [name for name, path in found.items() if path is None]:
            raise FileNotFoundError(f"{self.name} lacks {', '.join(missing)}, which its index or config names")
        return [path for path in found.values() if path]


class GgufFiles:
    """A GGUF file, with any further parts. No other file beside it counts."""

    def __init__(self, name: str, place: ModelFiles, wanted: str | None) -> None:
        """`wanted` is a type or a file of the folder or repository `place`. Without it, `name` is a path."""
        self.name, self.place, self._wanted = name, place, wanted

    @cached_property
    def filename(self) -> str:
        if self._wanted is None:
            return os.path.basename(self.name)
        return choose_file(self.place.list_files(), self._wanted, self.place.name)

    def location(self) -> str:
        return f"{self.place.location()}/{self.filename}"

    def version(self) -> object:
        parts = part_names(self.filename)  # listing a repository's files also tells its commit
        if not self.place.is_local:
            return self.place.version()
        return [path and _status_of(path) for path in map(self.place.find, parts)]


def _status_of(path: Path) -> list[int]:
    """Programs can set the time of writing, but not that of the last change of status."""
    status = path.stat()
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Source(NamedTuple):
    """A model, and any adapter of peft's to merge into it."""

    files: ModelFiles | GgufFiles
    adapter: ModelFiles | None = None


def find_files(
    name_or_path: str | os.PathLike[str], revision: str | None = None, adapter: str | os.PathLike[str] | None = None
) -> Source:
    """A GGUF file is named by its path, or as `repository:Q4_K_M`. Nothing is read or downloaded yet."""
    return Source(_find_base_model(name_or_path, revision), None if adapter is None else ModelFiles(adapter))


def _find_base_model(name_or_path: str | os.PathLike[str], revision: str | None) -> ModelFiles | GgufFiles:
    name = os.path.expanduser(os.fspath(name_or_path))
    refuse_url_unless_local(name)
    if is_gguf_file(name):
        if revision is not None:
            raise ValueError(f"{name} is a file, and only a model on the hub has a revision")
        return GgufFiles(name, ModelFiles(os.path.dirname(name) or os.curdir), None)
    if os.path.exists(name):
        return ModelFiles(name, revision)
    place, colon, wanted = name.rpartition(":")
    if colon:
        return GgufFiles(name, ModelFiles(place, revision), wanted)
    if name.endswith(".gguf"):
        raise FileNotFoundError(f"{name} does not exist. A file on the hub is named as repository:Q4_K_M")
    return ModelFiles(name, revision)
