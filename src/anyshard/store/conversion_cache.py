"""The conversion cache: a folder for each model that has been converted, which later runs map.

An entry is written under a hidden name, and then renamed. Any entry may be deleted at any time, as a process that
runs a model has its files open. Nothing here may keep a model from loading, so its own failures are passed over.
"""

import fcntl
import os
import re
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from errno import ENOSPC
from pathlib import Path
from typing import NamedTuple, TextIO

import msgspec
import xxhash

from anyshard._sizes import parse_size, size_text
from anyshard.spec.model_spec import SPEC_VERSION
from anyshard.spec.widths import Widths
from anyshard.store.converted import Converted, open_converted
from anyshard.store.file_header import CheckpointError
from anyshard.store.mapped import WeightFile
from anyshard.store.model_files import Source
from anyshard.system.locks import wait_for_lock
from anyshard.system.resources import boot_id

# Raise it when conversion would write other bytes for the same source and options.
_CONVERTER_VERSION = 2
_DEFAULT_LIMIT = "50GB"
_SPARE_BYTES = 500 * 10**6  # that are left free on the disk
_LABEL_FILE, _VERIFIED_FILE, _MOST_VERIFIED = ".label", ".anyshard-verified", 1000
_ENTRY = re.compile(r"[0-9a-f]{16}-[0-9a-f]{16}")
_UNFINISHED = re.compile(r"\.([0-9a-f]{16})\.partial\w+")


def cache_folder() -> Path:
    default = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "anyshard")
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("ANYSHARD_CACHE") or default)))


def cache_limit() -> int:
    text = os.environ.get("ANYSHARD_CACHE_LIMIT") or _DEFAULT_LIMIT
    if (limit := parse_size(text, "ANYSHARD_CACHE_LIMIT")) and text.strip()[-1] in "0123456789.":
        raise ValueError(f"ANYSHARD_CACHE_LIMIT needs a unit, as in 50GB: {text!r} would be that many bytes")
    return limit


class Entry(NamedTuple):
    path: Path
    label: str
    nbytes: int
    last_used: float


def list_entries() -> list[Entry]:
    """The one that was used longest ago comes first."""
    entries = []
    for path in cache_folder().iterdir() if cache_folder().is_dir() else ():
        with suppress(OSError):  # another process may be deleting it
            if _ENTRY.fullmatch(path.name):
                label = os.fsdecode(b"".join(each.read_bytes() for each in path.glob(_LABEL_FILE)))
                nbytes = sum(each.stat().st_size for each in path.iterdir())
                entries.append(Entry(path, label, nbytes, path.stat().st_mtime))
    return sorted(entries, key=lambda entry: entry.last_used)


def remove_unfinished() -> None:
    """Removes what killed conversions have left."""
    for path in cache_folder().glob(".*.partial*"):
        if found := _UNFINISHED.fullmatch(path.name):
            with suppress(OSError), _lock_file(found[1]) as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(path)


def _lock_file(name: str) -> TextIO:
    cache_folder().mkdir(parents=True, exist_ok=True)
    return open(cache_folder() / f".{name}.lock", "a")


class CacheSlot:
    """The place of one source with one set of options. It holds one version of the source at a time."""

    def __init__(self, source: Source, widths: Widths, dtype: str) -> None:
        self._parts, self._options = list(filter(None, source)), [widths, dtype, SPEC_VERSION, _CONVERTER_VERSION]
        self.path, self._label = cache_folder() / self._key(), " + ".join(each.location() for each in self._parts)
        self._name = self.path.name.partition("-")[0]

    def _key(self) -> str:
        locations, versions = zip(*((each.location(), each.version()) for each in self._parts))
        return f"{_hash([locations, self._options])}-{_hash(versions)}"

    def find(self) -> Converted | None:
        """It removes an entry that is damaged."""
        try:
            if converted := open_converted(self.path.joinpath):
                verify_once(converted.files)
                with suppress(OSError):
                    os.utime(self.path, (time.time(),) * 2)  # the kernel's own clock for files is coarse
                return converted
        except CheckpointError:
            self.remove()
        except OSError:
            pass
        return None

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Waits for any process that is converting the same. Without locks, both would do the work."""
        with ExitStack() as stack:
            with suppress(OSError):
                wait_for_lock(stack.enter_context(_lock_file(self._name)).fileno(), fcntl.LOCK_EX, self._label)
            yield

    @contextmanager
    def writing(self, nbytes: int, widths_text: str) -> Iterator[Path]:
        """Yields an empty folder, which then becomes the entry. Hold the lock. It raises OSError if it cannot."""
        for path in (*cache_folder().glob(f"{self._name}-*"), *cache_folder().glob(f".{self._name}.partial*")):
            shutil.rmtree(path, ignore_errors=True)
        remove_unfinished()
        _make_room(nbytes)
        staging = Path(tempfile.mkdtemp(prefix=f".{self._name}.partial", dir=cache_folder()))  # for its owner alone
        try:
            yield staging
            if self._key() != self.path.name:  # the entry could hold one model under another's key
                raise OSError("its files changed as it was converted")
            (staging / _LABEL_FILE).write_bytes(os.fsencode(f"{self._label}, {widths_text}"))
            staging.rename(self.path)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def _hash(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(ascii(msgspec.to_builtins(value)).encode())


def _make_room(nbytes: int) -> None:
    """Removes the entries that were used longest ago. One model that is larger than the limit is kept, alone."""
    if not (limit := cache_limit()):
        raise OSError("ANYSHARD_CACHE_LIMIT is 0")
    entries, free = list_entries(), shutil.disk_usage(cache_folder()).free - _SPARE_BYTES
    held = sum(entry.nbytes for entry in entries)
    if nbytes > free + held:
        raise OSError(ENOSPC, f"it needs {size_text(nbytes)}, and {size_text(max(0, free + held))} can be had")
    excess = nbytes - min(free, limit - held)
    for entry in entries:
        if excess > 0:
            shutil.rmtree(entry.path, ignore_errors=True)
            excess -= entry.nbytes


def verify_once(files: list[WeightFile]) -> None:
    """Checks each file's bytes, unless that has been done since it last changed and since the machine started.

    After a restart the file must be read anyway, and a crash may have lost what was written just before.
    """
    record, known = cache_folder() / _VERIFIED_FILE, []
    with suppress(OSError):
        known = record.read_bytes().split()
    marks = {_hash([boot_id(), each.stamp, os.fstat(each.descriptor).st_ctime_ns]).encode(): each for each in files}
    if new := [mark for mark in marks if mark not in known]:
        for mark in new:
            marks[mark].verify()
        with suppress(OSError):
            record.parent.mkdir(parents=True, exist_ok=True)
            record.write_bytes(b"\n".join((known + new)[-_MOST_VERIFIED:]))
