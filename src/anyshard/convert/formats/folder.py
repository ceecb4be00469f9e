"""Reads a model's config and tokenizer through transformers."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    AutoConfig,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedTokenizerBase,
)

from anyshard.convert.formats.json_files import blaming, check_counts, read_json, without_marks
from anyshard.convert.formats.multimodal import text_config_of
from anyshard.models.skeleton import has_causal_model
from anyshard.store.model_files import QUANTIZED_INDEX, ModelFiles

# The hidden folder in which an unfinished calibration keeps its work.
CALIBRATION_NAME = ".anyshard-calibration"

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_MISTRAL_TYPES = ("mistral", "mistral3", "ministral", "pixtral", "voxtral")


class ModelFolder:
    adapter: "ModelFolder | None" = None  # of peft's, to merge into the weights as they are read

    def __init__(self, files: ModelFiles | str | os.PathLike[str]) -> None:
        self.files = files if isinstance(files, ModelFiles) else ModelFiles(files)
        self.name, self.is_local = self.files.name, self.files.is_local

    def find(self, filename: str) -> Path | None:
        return self.files.find(filename)

    @cached_property
    def config_path(self) -> Path:
        path = self.find("config.json")
        if path is None and Path(self.name, CALIBRATION_NAME).exists():
            raise FileNotFoundError(f"{self.name} holds an unfinished calibration: run its command again to resume it")
        if path is None and (gguf_file := min(Path(self.name).glob("[!.]*.gguf"), default=None)):
            raise FileNotFoundError(f"{self.name} has no config.json. To load a GGUF file, name it, as in {gguf_file}")
        if path is None and self.find("adapter_config.json"):
            raise FileNotFoundError(
                f"{self.name} holds only an adapter: name its base model, and give this as --adapter, or as adapter="
            )
        if path is None:
            raise FileNotFoundError(f"{self.name} has no config.json, so it is not a transformers model")
        return path

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        """The content of config.json."""
        content = read_json(self.config_path)
        check_counts(content, self.config_path)
        return content

    @property
    def quantization_config(self) -> Any:
        """What the config says of another tool's quantizing, if anything."""
        text_config = self.raw_config.get("text_config")
        of_text_model = text_config.get("quantization_config") if isinstance(text_config, dict) else None
        # The last is where compressed-tensors first kept it.
        return self.raw_config.get("quantization_config") or of_text_model or self.raw_config.get("compression_config")

    def config(self) -> PreTrainedConfig:
        """The config of the causal language model. For a multimodal checkpoint, that is its text model."""
        config = self._stored_config()
        if self.is_multimodal:
            config = text_config_of(config) or config
        if not has_causal_model(config):
            raise ValueError(f"{self.name} is a {config.model_type} model, not a causal language model")
        if (getattr(config, "num_hidden_layers", None) or 0) < 0:
            raise ValueError(f"{self.config_path} sets a negative number of layers")
        if self.find("adapter_config.json"):
            raise ValueError(f"{self.name} has an adapter, which would be left out: give it a folder of its own")
        config.name_or_path = self.name
        with blaming(self.config_path):
            for each in (config, config.get_text_config()):
                for key in ("quantization_config", "compression_config"):
                    vars(each).pop(key, None)  # or peft and transformers would look for that tool's layers
        return config

    @cached_property
    def is_multimodal(self) -> bool:
        """Whether the files hold more than the model. A quantized folder is always loaded as it was written."""
        return text_config_of(self._stored_config()) is not None and self.find(QUANTIZED_INDEX) is None

    def _stored_config(self) -> PreTrainedConfig:
        model_type = self.raw_config.get("model_type")
        if not isinstance(model_type, str) or model_type not in CONFIG_MAPPING:
            raise ValueError(f"{self.config_path} has the model type {model_type!r}, which transformers does not know")
        with blaming(self.config_path), without_marks(self.config_path.parent) as folder:
            return AutoConfig.from_pretrained(folder, trust_remote_code=False)

    def generation_config(self) -> GenerationConfig:
        if path := self.find("generation_config.json"):
            read_json(path)
            with blaming(path), without_marks(path.parent) as folder:
                return GenerationConfig.from_pretrained(folder)
        with blaming(self.config_path):  # where older models keep these settings
            return GenerationConfig.from_model_config(dict(self.raw_config))

    def tokenizer(self) -> PreTrainedTokenizerBase:
        """An adapter's own tokenizer or chat template is the one that it was trained with."""
        adapter = self.adapter
        tokenizer = adapter._own_tokenizer() if adapter and adapter._has_own_tokenizer() else self._own_tokenizer()
        template = (adapter and adapter._chat_template()) or tokenizer.chat_template or self._chat_template()
        if template and template != tokenizer.chat_template:
            tokenizer.chat_template = template
        return tokenizer

    def has_tokenizer(self) -> bool:
        return self._has_own_tokenizer() or (self.adapter is not None and self.adapter._has_own_tokenizer())

    def _has_own_tokenizer(self) -> bool:
        return any(map(self.find, _TOKENIZER_FILES))

    def _own_tokenizer(self) -> PreTrainedTokenizerBase:
        if not self._has_own_tokenizer():
            raise FileNotFoundError(f"{self.name} has no tokenizer files")
        # They are fetched here, as transformers takes a request that fails for a file that is not there.
        paths = [path for path in map(self.find, (*_TOKENIZER_FILES, *_TOKENIZER_SETTINGS)) if path]
        config = self.find("config.json") if self.is_local or not self.find("adapter_config.json") else None
        # mistral-common's tokenizers have no chat template, and Mistral's older files split words wrongly.
        options: dict[str, Any] = {"trust_remote_code": False, "mistral_format": False}
        if config and self.raw_config.get("model_type") in _MISTRAL_TYPES:
            options["fix_mistral_regex"] = True
        try:
            with blaming(f"{self.name}'s {paths[0].name}, or its settings,"), without_marks(paths[0].parent) as folder:
                if folder == paths[0].parent and not (self.is_local or self.files.hub.is_offline):
                    return AutoTokenizer.from_pretrained(self.name, revision=self.files.hub.revision, **options)
                return AutoTokenizer.from_pretrained(folder, **options)
        except ValueError:
            for path in paths:
                if path.suffix == ".json":
                    read_json(path)  # whose error, if any, is more exact
            raise

    def _chat_template(self) -> Any:
        if path := self.find("chat_template.jinja"):
            return path.read_text(encoding="utf-8-sig")
        for path in filter(None, map(self.find, ("tokenizer_config.json", "chat_template.json"))):
            template = read_json(path).get("chat_template")
            if isinstance(template, list):
                with blaming(path):
                    return {each["name"]: each["template"] for each in template}
            if template:
                return template
        return None
