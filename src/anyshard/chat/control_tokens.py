"""Lets only a chat template write the tokens that give a prompt its structure, such as `<|im_start|>`.

A conversation is rendered a second time, with every character that could start such a token replaced in the callers'
text. The tokens that are still there are the template's own, however it has joined or edited that text.
"""

import json
import re
import secrets
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import tokenizers

from anyshard.chat.messages import Message
from anyshard.chat.tokenizer import Tokenizer

# Rare letters, which templates pass on as they do any text.
_STAND_INS = range(0x20000, 0x2A6E0)


class Tokenized(NamedTuple):
    ids: list[int]
    ends: list[int]  # the character at which each token ends, if the tokenizer can tell


class Disguise:
    """Replaces the first characters of control tokens by others, which a given text lacks."""

    def __init__(self, tokens: Iterable[str], in_answers: list[str], text: str) -> None:
        """An assistant's message keeps the tokens `in_answers`."""
        present = set(text)
        unused = (each for each in _STAND_INS if chr(each) not in present)
        firsts = {ord(content[0]) for content in tokens}
        self._hide = dict(zip(firsts, unused))
        if len(self._hide) < len(firsts):
            raise ValueError("the messages have too many different characters")
        self._show = {stand_in: first for first, stand_in in self._hide.items()}
        self._in_answers = in_answers

    def of_message(self, message: Message) -> Message:
        hidden = self.of_value(message) | {"role": message["role"]}
        for content in self._in_answers if message["role"] == "assistant" else ():
            hidden["content"] = hidden["content"].replace(self.of_value(content), content)
        return hidden

    def of_value(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self.of_value(key): self.of_value(each) for key, each in value.items()}
        if isinstance(value, (list, tuple)):
            return list(map(self.of_value, value))
        return value.translate(self._hide) if isinstance(value, str) else value

    def removed_from(self, text: str) -> str:
        return text.translate(self._show)


class ControlTokens:
    """A tokenizer's special tokens, and the other added tokens that its chat template names."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, settings, special = tokenizer, tokenizer.settings, tokenizer.special_tokens
        source = str(settings.chat_template)
        self._ids = {
            content: number
            for number, content in settings.added_tokens.items()
            if content.strip() and (number in special or content in source)
        }
        # An answer shows the tokens that are not special, and a template may cut it at one, such as `</think>`.
        cuts = re.findall(r"""split\(\s*["'](.+?)["']""", source)
        self._in_answers = [each for each in cuts if each in self._ids and self._ids[each] not in special]
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        # Any text may hold a character that has no token.
        self._watched = set(self._ids.values()) - {settings.unknown_token}

    def disguise_for(self, text: str) -> Disguise:
        return Disguise(self._ids, self._in_answers, text)

    def tokenize(self, text: str, disguised: str, disguise: Disguise) -> Tokenized:
        """Takes the two renderings of one conversation."""
        written = self._among(map(self._ids.__getitem__, self._pattern.findall(disguised)))
        ids, spans = self._tokenizer.encode(text, add_special_tokens=False)
        result = Tokenized(ids, [end for _, end in spans])
        if self._among(ids) != written and not self._tokenizer.settings.is_in_python:
            result = self._tokenize_as_text(disguised, disguise)
        if self._among(result.ids) != written:
            raise ValueError(
                "a message spells one of the model's special tokens, which its tokenizer cannot keep as text"
            )
        return result

    def _among(self, ids: Any) -> list[int]:
        return [each for each in ids if each in self._watched]

    def _tokenize_as_text(self, disguised: str, disguise: Disguise) -> Tokenized:
        tokenizer, prefix, own_ids = self._renamed
        found = tokenizer.encode(
            disguise.removed_from(self._pattern.sub(lambda token: prefix + token[0], disguised)),
            add_special_tokens=False,
        )
        ids, ends, added = [own_ids.get(each, each) for each in found.ids], [], 0
        controls = {tokenizer.token_to_id(prefix + content) for content in self._ids}
        for number, (_, end) in zip(found.ids, found.offsets):
            added += len(prefix) * (number in controls)
            ends.append(end - added)
        return Tokenized(ids, ends)

    @cached_property
    def _renamed(self) -> tuple[tokenizers.Tokenizer, str, dict[int, int]]:
        """A tokenizer whose control tokens have a secret prefix, that prefix, and the true ids of its added tokens."""
        settings, prefix = json.loads(self._tokenizer.backend.to_str()), f"<{secrets.token_hex(8)}"
        for token in settings["added_tokens"]:
            token["content"] = prefix * (token["content"] in self._ids) + token["content"]
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings))
        new_ids = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, prefix, {new_ids[each["content"]]: each["id"] for each in settings["added_tokens"]}
