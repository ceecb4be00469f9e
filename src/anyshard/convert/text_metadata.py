"""Turns what transformers knows of a model's tokenizer and generation config into plain data."""

from typing import Any

import msgspec

from anyshard.convert.formats.folder import ModelFolder
from anyshard.convert.formats.json_files import blaming
from anyshard.models.language_model import context_length, vocabulary_size
from anyshard.spec.model_spec import GenerationRules, TextMetadata, TokenizerSettings

# transformers has none for Granite 3, whose calls are a JSON list that follows one token. 3.1 spells out a tag.
_GRANITE_CALLS = "<|tool_call|>"
_GRANITE = {
    "start_anchor": "<|start_of_role|>assistant<|end_of_role|>",
    "fields": {
        "content": {"content": "text"},
        "tool_calls": {
            "open": [_GRANITE_CALLS, "<tool_call>"],
            "content": "json",
            "transform_each": True,
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
        },
    },
}


def text_metadata(folder: ModelFolder, config: Any, tokenizer: Any) -> TextMetadata:
    """The tokenizer may be None."""
    generation_config = folder.generation_config()
    with blaming(f"{folder.name}'s generation config or tokenizer"):
        described = TextMetadata(
            vocabulary=vocabulary_size(config),
            context_length=context_length(config),
            rules=_rules(generation_config, tokenizer),
            tokenizer=None if tokenizer is None else tokenizer_settings(tokenizer, config),
        )
        return msgspec.convert(msgspec.to_builtins(described), TextMetadata)  # which checks the types of the values


def _rules(config: Any, tokenizer: Any) -> GenerationRules:
    named = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    biases = config.sequence_bias or ()
    return GenerationRules(
        end_tokens=frozenset(each for each in (*named, getattr(tokenizer, "eos_token_id", None)) if each is not None),
        stop_strings=(config.stop_strings,) if isinstance(config.stop_strings, str) else config.stop_strings or (),
        repetition_penalty=config.repetition_penalty or 1.0,
        no_repeat_ngram_size=config.no_repeat_ngram_size or 0,
        sequence_biases=tuple(biases.items() if isinstance(biases, dict) else biases),
        banned_sequences=(*(config.bad_words_ids or ()), *((token,) for token in config.suppress_tokens or ())),
    )


def tokenizer_settings(tokenizer: Any, config: Any) -> TokenizerSettings:
    added, unknown = tokenizer.added_tokens_decoder, tokenizer.unk_token_id
    named = set(tokenizer.all_special_ids)
    return TokenizerSettings(
        chat_template=tokenizer.chat_template or None,
        response_template=_response_template(tokenizer, config) if tokenizer.chat_template else None,
        named_tokens=tokenizer.special_tokens_map,
        added_tokens={number: token.content for number, token in added.items()},
        special_ids=frozenset(number for number, token in added.items() if token.special or number in named),
        end_token=tokenizer.eos_token_id,
        unknown_token=None if unknown in (tokenizer.eos_token_id, tokenizer.bos_token_id) else unknown,
        splits_special_tokens=bool(tokenizer.split_special_tokens),
        is_in_python=not tokenizer.is_fast,
    )


def _response_template(tokenizer: Any, config: Any) -> dict[str, Any] | None:
    """How the model writes reasoning and tool calls: the tokenizer's own, or else one for the model's type."""
    from transformers.cli.serving.utils import get_response_template

    is_granite = config.model_type.startswith("granite") and _GRANITE_CALLS in str(tokenizer.chat_template)
    return get_response_template(tokenizer, config) or (_GRANITE if is_granite else None)


def tokenizer_json(tokenizer: Any) -> str | None:
    """None for no tokenizer, and for one that is written in Python."""
    return tokenizer.backend_tokenizer.to_str() if tokenizer is not None and tokenizer.is_fast else None
