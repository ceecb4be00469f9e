"""Finds a model's files, in a folder or on the hub."""

import json
import os
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, HfHubHTTPError, HFValidationError, LocalEntryNotFoundError
from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoTokenizer, GenerationConfig

from anyshard.checkpoint.header import CheckpointError, parsing
from anyshard.quant import QuantFormat

# Not a name that transformers knows, or it would load such a folder with random linear layers.
QUANTIZED_INDEX, QUANTIZED_VERSION = "anyshard.json", 1


class Folder:
    def __init__(self, name_or_path: str | os.PathLike[str]) -> None:
        self.name = os.path.expanduser(os.fspath(name_or_path))
        if os.path.isfile(self.name):
            raise NotADirectoryError(f"{self.name} is a file: give the model's folder")
        # On the hub, all files come from the commit of the first, even if the branch moves meanwhile.
        self._commit: str | None = None

    def find(self, filename: str) -> Path | None:
        if os.path.isdir(self.name):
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

    @cached_property
    def _config(self) -> tuple[Path, dict[str, Any]]:
        if (path := self.find("config.json")) is None:
            raise FileNotFoundError(f"{self.name} has no config.json, so it is not a transformers model")
        return path, _read_json(path)

    def causal_config(self) -> Any:
        path, kind = self._config[0], self._config[1].get("model_type")
        if kind not in CONFIG_MAPPING:
            raise ValueError(f"{self.name} is of the model type {kind!r}, which transformers does not know")
        config = AutoConfig.from_pretrained(path.parent, trust_remote_code=False)
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{self.name} is a {config.model_type} model, not a causal language model")
        if getattr(config, "quantization_config", None):
            raise ValueError(f"{self.name} was quantized by another tool: load the float model, and pass bits")
        if self.find("adapter_config.json"):
            raise ValueError(f"{self.name} has an adapter, which would be left out: merge it into the weights first")
        return config

    def generation_config(self) -> Any:
        if path := self.find("generation_config.json"):
            return GenerationConfig.from_pretrained(path.parent)
        return GenerationConfig.from_model_config(dict(self._config[1]))  # where older models keep these settings

    def tokenizer(self) -> Any:
        return AutoTokenizer.from_pretrained(self.name, revision=self._commit, trust_remote_code=False)

    def has_tokenizer(self) -> bool:
        return any(map(self.find, ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")))

    @cached_property
    def _quantized(self) -> tuple[QuantFormat, list[str]] | None:
        if (path := self.find(QUANTIZED_INDEX)) is None:
            return None
        index = _read_json(path)
        with parsing(str(path), "content"):
            if index["version"] > QUANTIZED_VERSION:
                raise CheckpointError(f"{self.name} was written by a newer anyshard: upgrade it")
            return QuantFormat.unsized(index["bits"], index["group_size"]), [*map(str, index["files"])]

    def quantized_as(self) -> QuantFormat | None:
        return self._quantized[0] if self._quantized else None

    def format_for(self, bits: int | None, group_size: int | None) -> QuantFormat | None:
        """What the caller asks for, or what a quantized folder holds."""
        asked, stored = None if bits is None else QuantFormat.unsized(bits, group_size), self.quantized_as()
        if stored and (bits not in (None, stored.bits) or group_size not in (32, stored.group_size)):
            raise ValueError(
                f"{self.name} holds {stored.bits}-bit weights in groups of {stored.group_size}, and no others"
            )
        return stored or asked

    def weight_files(self) -> list[Path]:
        if self._quantized:
            return self._listed(self._quantized[1])
        named = self._config[1].get("transformers_weights")
        usual = "model.safetensors", "model.safetensors.index.json"
        if (path := self._listed([named])[0] if named else next(filter(None, map(self.find, usual)), None)) is None:
            unreached = "" if os.path.isdir(self.name) else ", or the hub cannot be reached"
            raise FileNotFoundError(f"{self.name} has no {' and no '.join(usual)}{unreached}")
        if path.suffix != ".json":
            return [path]
        with parsing(str(path), "content"):
            names = sorted({*map(str, _read_json(path)["weight_map"].values())})
        return self._listed(names)

    def _listed(self, names: list[str]) -> list[Path]:
        found = {name: self.find(name) if Path(name).name == name else None for name in names}
        if missing := [name for name, path in found.items() if path is None]:
            raise FileNotFoundError(f"{self.name} lacks {', '.join(missing)}, which its index or config names")
        return [path for path in found.values() if path]


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_text(encoding="utf-8"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
