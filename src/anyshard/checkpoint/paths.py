"""Tells URLs from paths. As a path, `s3://bucket/run` would silently become a local folder named `s3:`."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from anyshard.store.model_files import URL_PATTERN

_READ_AHEAD_BYTES = 8 << 20


@dataclass(frozen=True)
class Url:
    """A file or a directory in one of fsspec's file systems, with the few methods of a `Path` that checkpoints use."""

    store: Any
    path: str

    def __str__(self) -> str:
        return self.store.unstrip_protocol(self.path)  # which leaves out any password

    def __truediv__(self, name: str) -> "Url":
        return Url(self.store, posixpath.join(self.path, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    def _kind(self) -> str | None:
        """The store's own `isfile` and `isdir` would take a request that fails for a file that is not there."""
        self.store.invalidate_cache()  # another rank may have written it
        try:
            return self.store.info(self.path)["type"]
        except FileNotFoundError:
            return None

    def is_file(self) -> bool:
        return self._kind() == "file"

    def is_dir(self) -> bool:
        return self._kind() == "directory"

    def iterdir(self) -> list["Url"]:
        self.store.invalidate_cache()
        try:
            paths = self.store.ls(self.path, detail=False)
        except FileNotFoundError:  # a bucket has no empty directories
            self._require_bucket()
            return []
        return [self / posixpath.basename(path.rstrip("/")) for path in paths]

    def mkdir(self, parents: bool, exist_ok: bool) -> None:
        self._require_bucket()  # which the store would make
        self.store.makedirs(self.path, exist_ok=exist_ok)

    def _require_bucket(self) -> None:
        if hasattr(self.store, "split_path"):  # as the stores of S3, Google and Azure have
            bucket = self.store.split_path(self.path)[0]
            try:
                self.store.info(bucket)
            except FileNotFoundError:
                raise ValueError(f"{self} is in the bucket {bucket!r}, which does not exist") from None
            except PermissionError:  # a key may be good for some of its objects alone
                pass

    def rmdir(self) -> None:
        if self.is_dir() and not self.iterdir():  # some stores would delete what it holds
            self.store.rmdir(self.path)

    def unlink(self, missing_ok: bool) -> None:
        with suppress(*[FileNotFoundError] if missing_ok else []):
            self.store.rm_file(self.path)

    def open_to_read(self) -> BinaryIO:
        return self.store.open(self.path, "rb", block_size=_READ_AHEAD_BYTES)

    @contextmanager
    def replacing(self) -> Iterator[BinaryIO]:
        """Yields a new file to write. The store shows it only once it is committed, as object stores do an upload."""
        with self.store.transaction as transaction:
            file = self.store.open(self.path, "wb")
            if not hasattr(file, "commit"):  # as in pyarrow's stores, which write in place
                transaction.files.clear()
            try:
                yield file
            except BaseException:
                with suppress(AttributeError):
                    file.closed = True  # or it would close itself, at which some stores publish what they have
                raise
            file.close()


Place = Path | Url


def place_of(target: str | os.PathLike[str] | Url, *, to_read: bool = False) -> Place:
    """A path is made absolute, with any `~` expanded. One that exists can be read even if it looks like a URL."""
    if isinstance(target, Url):
        return target
    text = os.fsdecode(target)
    if not URL_PATTERN.match(text) or (to_read and os.path.exists(text)):
        return Path(os.path.expanduser(text)).absolute()
    if "://" not in text:
        raise ValueError(f"{text} is a URL that has lost a slash, as a Path does to it: give it as a str")
    import fsspec

    # A transaction belongs to the whole instance, so this one is not shared with the caller's code.
    store, path = fsspec.url_to_fs(text, skip_instance_cache=True)
    return Path(path) if isinstance(store, fsspec.get_filesystem_class("file")) else Url(store, path)


def is_link(place: Place) -> bool:
    return isinstance(place, Path) and place.is_symlink()


def open_to_read(place: Place) -> BinaryIO:
    return place.open_to_read() if isinstance(place, Url) else open(place, "rb", buffering=0)


def uncached(place: Place) -> Place:
    """The same file, past any copy that a URL such as `simplecache::s3://bucket/run` would keep of it."""
    while isinstance(place, Url) and hasattr(place.store, "pop_from_cache"):
        place = Url(place.store.fs, place.path)
    return place


def url_within(url: str, name: str) -> str:
    """That of a directory's entry. Unlike `str` of a `Url`, it keeps the host, the user and a chain's other links."""
    links = url.split("::")
    first_with_path = next((index for index, link in enumerate(links) if link.partition("://")[2]), -1)
    links[first_with_path] = posixpath.join(links[first_with_path], name)
    return "::".join(links)
