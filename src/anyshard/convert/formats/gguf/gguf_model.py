"""A GGUF file in the place of a model's folder."""

import copy
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig, PreTrainedConfig, PreTrainedTokenizerBase

from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.gguf.architectures import ARCHITECTURES, config_of
from anyshard.convert.formats.gguf.gguf_header import Header
from anyshard.convert.formats.gguf.metadata import Settings
from anyshard.convert.formats.gguf.split_files import read_parts
from anyshard.convert.formats.gguf.vocabulary import Vocabulary
from anyshard.convert.formats.json_files import blaming, check_counts
from anyshard.store.model_files import GgufFiles


class GgufModel(ModelFolder):
    """No other file beside it counts."""

    def __init__(self, gguf: GgufFiles) -> None:
        self.name, self.is_local, self._gguf = gguf.name, gguf.place.is_local, gguf

    def find(self, filename: str) -> Path | None:
        return None

    @cached_property
    def header(self) -> Header:
        return read_parts(self._gguf.filename, self._gguf.place.find)

    @cached_property
    def architecture(self) -> str:
        metadata = self.header.metadata
        name, purpose = metadata.get("general.architecture"), metadata.get("general.type", "model")
        if purpose != "model":
            raise ValueError(f"{self.name} is not a model: its general.type is {purpose!r}")
        if not isinstance(name, str) or name not in ARCHITECTURES:
            raise ValueError(
                f"{self.name} has the architecture {name!r}, "
                f"and of GGUF files anyshard reads only {', '.join(ARCHITECTURES)}"
            )
        return name

    @cached_property
    def config_path(self) -> Path:
        return Path(self.name)

    @cached_property
    def raw_config(self) -> dict[str, Any]:
        settings, vocabulary = Settings(self.header, self.architecture), Vocabulary(self.header.metadata)
        with blaming(self.name):
            if "prism.hadamard.version" in self.header.metadata:
                raise ValueError("its prism.hadamard transform acts on activations, which anyshard cannot do")
            config = config_of(ARCHITECTURES[self.architecture], settings)
            if len(vocabulary.tokens) > config["vocab_size"]:
                raise ValueError(
                    f"it has {len(vocabulary.tokens):,} tokens, and embeddings for {config['vocab_size']:,}"
                )
            config["bos_token_id"], config["pad_token_id"] = map(vocabulary.special_id, ("bos", "padding"))
            config["eos_token_id"] = vocabulary.end_ids() or None
            if unused := settings.unused():
                raise ValueError(f"it has settings that anyshard cannot apply: {', '.join(unused)}")
        check_counts(config, self.config_path)
        return config

    def _stored_config(self) -> PreTrainedConfig:
        content = copy.deepcopy(self.raw_config)
        with blaming(self.name):
            return AutoConfig.for_model(**content)

    def generation_config(self) -> GenerationConfig:
        config = super().generation_config()
        with blaming(self.name):
            if (penalty := Settings(self.header, "general").positive("sampling.penalty_repeat", 1.0)) != 1:
                config.repetition_penalty = penalty
            config.suppress_tokens = Vocabulary(self.header.metadata).suppressed_ids() or None
        return config

    def _has_own_tokenizer(self) -> bool:
        return bool(Vocabulary(self.header.metadata).tokens)

    def _own_tokenizer(self) -> PreTrainedTokenizerBase:
        vocabulary = Vocabulary(self.header.metadata)
        with blaming(f"{self.name}'s tokenizer"):
            return vocabulary.tokenizer()
