"""Finds a model's files, in a folder or on the hub."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from transformers import (
    CONFIG_MAPPING,
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)


class ModelFolder:
    """A local folder, or a repository on the hub whose files are downloaded as they are asked for."""

    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(os.fspath(name_or_path))
        if os.path.isfile(self.name):
            raise NotADirectoryError(f"{self.name} is a file: give the model's folder")
        # On the hub, all files come from the commit of the first, even if the branch moves meanwhile.
        self._commit: str | None = None

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.name)

    def find(self, filename: str) -> Path | None:
        """The file's local path, or None if the model has no such file."""
        if self.is_local:
            path = Path(self.name, filename)
            return path if path.is_file() else None
        try:
            path = Path(hf_hub_download(self.name, filename, revision=self._commit))
        except HFValidationError:
            raise FileNotFoundError(f"{self.name} is neither a folder nor the name of a model on the hub") from None
        except (LocalEntryNotFoundError, HfHubHTTPError) as error:
            # Offline, a file that was never cached counts as absent.
            if isinstance(error, EntryNotFoundError) and filename != "config.json":
                return None
            raise FileNotFoundError(
                f"{self.name} is not a folder, and the hub did not give its {filename}: check the name, the "
                f"connection, and your access to it ({str(error).strip().splitlines()[0]})"
            ) from None
        self._commit = path.parent.name
        return path

    def find_listed(self, filenames: list[str]) -> list[Path]:
        """The paths of files that an index or the config names. They must all be there, in the folder itself."""
        found = {name: self.find(name) if Path(name).name == name else None for name in filenames}
        if missing := [name for name, path in found.items() if path is None]:
            raise FileNotFoundError(f"{self.name} lacks {', '.join(missing)}, which its index or config names")
        return [path for path in found.values() if path]

    @cached_property
    def _config_path(self) -> Path:
        path = self.find("config.json")
        if path is None:
            raise FileNotFoundError(f"{self.name} has no config.json, so it is not a transformers model")
        return path

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """The content of config.json."""
        return read_json(self._config_path)

    def config(self) -> PreTrainedConfig:
        """The config, if it is that of a causal language model."""
        model_type = self.raw_config.get("model_type")
        if model_type not in CONFIG_MAPPING:
            raise ValueError(f"{self.name} is of the model type {model_type!r}, which transformers does not know")
        config = AutoConfig.from_pretrained(self._config_path.parent, trust_remote_code=False)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{self.name} is a {config.model_type} model, not a causal language model")
        if self.find("adapter_config.json"):
            raise ValueError(f"{self.name} has an adapter, which would be left out: merge it into the weights first")
        config.name_or_path = self.name
        return config

    def generation_config(self) -> GenerationConfig:
        if path := self.find("generation_config.json"):
            return GenerationConfig.from_pretrained(path.parent)
        return GenerationConfig.from_model_config(dict(self.raw_config))  # where older models keep these settings

    def tokenizer(self) -> PreTrainedTokenizerBase:
        return AutoTokenizer.from_pretrained(self.name, revision=self._commit, trust_remote_code=False)

    def has_tokenizer(self) -> bool:
        return any(map(self.find, ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
