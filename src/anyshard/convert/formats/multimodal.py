"""Finds the text model in a multimodal checkpoint."""

import re
from collections.abc import Mapping
from typing import Any, TypeVar

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedConfig, PreTrainedModel

Weight = TypeVar("Weight")

# `AutoModelForCausalLM` does not take these, though they pass text to a causal model as it is.
_PLAIN_WRAPPERS = ("llava", "llava_next", "llava_onevision", "internvl", "mistral3")
# Checkpoints have had `language_model.model.layers` and `model.language_model.layers`.
_IN_TEXT_MODEL = re.compile(r"(?:model\.)?language_model\.(?:model\.)?(.+)|(lm_head\..+)")


def text_config_of(config: PreTrainedConfig) -> PreTrainedConfig | None:
    """The config of the causal model within a multimodal one, unless `AutoModelForCausalLM` finds that itself."""
    text_config = getattr(config, "text_config", None)
    if type(text_config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return None
    model_class: Any = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(config), None)
    builds_whole = model_class is not None and isinstance(config, model_class.config_class)
    if not builds_whole and config.model_type not in _PLAIN_WRAPPERS:
        return None
    assert text_config is not None
    text_config.tie_word_embeddings = getattr(config, "tie_word_embeddings", text_config.tie_word_embeddings)
    text_config.dtype = config.dtype or text_config.dtype
    return text_config


def text_weights(stored: Mapping[str, Weight], text_model: PreTrainedModel) -> dict[str, Weight]:
    """The text model's weights among a multimodal one's, under the names that it has on its own."""
    weights = {}
    for key, weight in stored.items():
        if match := _IN_TEXT_MODEL.fullmatch(key):
            name = match[1] or match[2]
            weights[name if name.startswith("lm_head.") else f"{text_model.base_model_prefix}.{name}"] = weight
    return weights
