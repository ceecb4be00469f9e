"""Fetches a model's files from the Hugging Face hub, or from its cache while the hub does not answer."""

import warnings
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import huggingface_hub as hub  # for the names that take long to import, and that a converted model does not need
from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    is_offline_mode,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    CachedRepoTreeNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)
from huggingface_hub.utils import validate_repo_id

from anyshard.store.gguf_names import files_in
from anyshard.system.background import in_background

_FIRST_FILE = "config.json"
_PATIENCE_SECONDS = 5


class HubRepository:
    """All files come from the commit of the first, even if the branch moves meanwhile."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self._snapshot: Path | None = None
        self._commit: str | None = None
        self._request: tuple[Path, Future[Any]] | None = None
        try:
            validate_repo_id(name)
        except HFValidationError:
            raise FileNotFoundError(f"{name} is neither a folder nor the name of a model on the hub") from None

    def commit(self) -> str | None:
        """That which the revision stands for now. It takes one request, unless the cache lacks that commit."""
        _ = self.is_offline  # which asks the hub
        if self._commit is None:
            self.download(_FIRST_FILE)
            self._commit = self.revision
        return self._commit

    def download(self, filename: str) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        try:
            path = Path(hf_hub_download(self.name, filename, revision=self.revision, local_files_only=self.is_offline))
        except (LocalEntryNotFoundError, HfHubHTTPError) as error:
            is_absent = _is_not_found(error)
            if filename != _FIRST_FILE and (is_absent or self._is_absent_by_the_cache(filename)):
                if is_absent:
                    self._note_absence(filename)
                return None
            if self.is_offline and not is_offline_mode():
                raise FileNotFoundError(
                    f"the hub does not answer, and the cache cannot say whether {self.name} has a {filename}. "
                    "To take the cached files for all of them, set HF_HUB_OFFLINE=1"
                ) from None
            hint = f". If it holds GGUF files, name one, as in {self.name}:Q4_K_M" if is_absent else ""
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub did not give its {filename}: check the name and the "
                f"revision, the connection, and your access to it ({_first_line(error)}){hint}"
            ) from None
        self._snapshot = path.parents[filename.count("/")]
        self.revision = self._snapshot.name
        return path

    def _note_absence(self, filename: str) -> None:
        """As the hub's client does, but only for a 404 that names a commit, which a mirror's may not."""
        if self._snapshot is not None:
            note = self._snapshot.parent.with_name(".no_exist") / self._snapshot.name / filename
            with suppress(OSError):  # a read-only cache
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()

    def _is_absent_by_the_cache(self, filename: str) -> bool:
        """It notes each 404, and the listing of a whole download. In offline mode, the user says that it has all."""
        if is_offline_mode() or try_to_load_from_cache(self.name, filename, revision=self.revision) is not None:
            return True
        try:
            return all(file.path != filename for file in hub.get_cached_repo_tree(self.name, revision=self.revision))
        except CachedRepoTreeNotFoundError:
            return False

    def list_files(self) -> list[str]:
        """The names of its files. If the hub does not give them, they are those in the cache."""
        try:
            info = hub.HfApi().model_info(self.name, revision=self.revision, timeout=_PATIENCE_SECONDS)
        except Exception as error:  # as in `is_offline`
            return self._list_cached_files(error)
        self.is_offline, self._commit = False, info.sha
        return [each.rfilename for each in info.siblings or ()]

    def _list_cached_files(self, cause: Exception) -> list[str]:
        try:
            # With no file asked for, a snapshot that has only some of them will do.
            folder = hub.snapshot_download(self.name, revision=self.revision, local_files_only=True, allow_patterns=[])
        except LocalEntryNotFoundError:
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub did not list its files: check the name and the "
                f"revision, the connection, and your access to it ({_first_line(cause)})"
            ) from None
        if not is_offline_mode():
            self._warn_of_cache(cause)
        self.is_offline, self._commit = True, Path(folder).name
        return files_in(Path(folder))

    def _warn_of_cache(self, cause: BaseException) -> None:
        warnings.warn(f"using the cached {self.name}, as the hub did not give it: {_first_line(cause)}", stacklevel=1)

    def ask_ahead(self) -> None:
        """Starts the request of `is_offline`, so that the caller can do other work while the hub answers."""
        cached = None if is_offline_mode() else try_to_load_from_cache(self.name, _FIRST_FILE, revision=self.revision)
        if isinstance(cached, str) and not self._request:
            url = hf_hub_url(self.name, _FIRST_FILE, revision=self.revision)
            self._request = Path(cached), in_background(partial(get_hf_file_metadata, url, timeout=_PATIENCE_SECONDS))

    @cached_property
    def is_offline(self) -> bool:
        """Whether to use the cache alone. The hub is asked once, as its client would retry for each file."""
        self.ask_ahead()
        if not self._request:
            return is_offline_mode()
        (cached, answer), self._request = self._request, None
        if error := answer.exception():  # of the hub's client, or of its HTTP library
            self._warn_of_cache(error)
            return True
        if answer.result().commit_hash == cached.parent.name:
            self.revision = self._commit = cached.parent.name
        return False


def _is_not_found(error: BaseException) -> bool:
    return any(isinstance(e, HfHubHTTPError) and e.response.status_code == 404 for e in (error, error.__cause__))


def _first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0]
