"""Fetches a model's files from the Hugging Face hub, or from its cache while the hub does not answer."""

import warnings
from functools import cached_property
from pathlib import Path

from huggingface_hub import get_hf_file_metadata, hf_hub_download, hf_hub_url, is_offline_mode, try_to_load_from_cache
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

_FIRST_FILE = "config.json"
_PATIENCE_SECONDS = 5


class HubRepository:
    """All files come from the commit of the first, even if the branch moves meanwhile."""

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision

    def download(self, filename: str) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        try:
            path = Path(hf_hub_download(self.name, filename, revision=self.revision, local_files_only=self.is_offline))
        except HFValidationError:
            raise FileNotFoundError(f"{self.name} is neither a folder nor the name of a model on the hub") from None
        except (LocalEntryNotFoundError, HfHubHTTPError) as error:
            # Offline, a file that was never cached counts as absent.
            if isinstance(error, EntryNotFoundError) and filename != _FIRST_FILE:
                return None
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub did not give its {filename}: check the name and the "
                f"revision, the connection, and your access to it ({_first_line(error)})"
            ) from None
        self.revision = path.parents[filename.count("/")].name
        return path

    @cached_property
    def is_offline(self) -> bool:
        """Whether to use the cache alone. The hub is asked once, as its client would retry for each file."""
        if is_offline_mode():
            return True
        if not isinstance(try_to_load_from_cache(self.name, _FIRST_FILE, revision=self.revision), str):
            return False
        try:
            get_hf_file_metadata(hf_hub_url(self.name, _FIRST_FILE, revision=self.revision), timeout=_PATIENCE_SECONDS)
        except Exception as error:  # its HTTP library, and so the classes of its errors, differ between releases
            warnings.warn(
                f"using the cached {self.name}, as the hub did not give it: {_first_line(error)}", stacklevel=1
            )
            return True
        return False


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
