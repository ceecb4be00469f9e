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

from tokenizers import Tokenizer

from anyshard.chat.detokenizer import special_tokens_of
from anyshard.chat.messages import Message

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

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer, source, special = tokenizer, str(tokenizer.chat_template), special_tokens_of(tokenizer)
        self._ids = {
            token.content: number
            for number, token in tokenizer.added_tokens_decoder.items()
            if token.content.strip() and (number in special or token.content in source)
        }
        # An answer shows the tokens that are not special, and a template may cut it at one, such as `</think>`.
        cuts = re.findall(r"""split\(\s*["'](.+?)["']""", source)
        self._in_answers = [each for each in cuts if each in self._ids and self._ids[each] not in special]
        self._pattern = re.compile("|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)")
        # Any text may hold a character that has no token.
        unknown = {tokenizer.unk_token_id} - {tokenizer.eos_token_id, tokenizer.bos_token_id}
        self._watched = set(self._ids.values()) - unknown

    def disguise_for(self, text: str) -> Disguise:
        return Disguise(self._ids, self._in_answers, text)

    def tokenize(self, text: str, disguised: str, disguise: Disguise) -> Tokenized:
        """Takes the two renderings of one conversation."""
        written = self._among(map(self._ids.__getitem__, self._pattern.findall(disguised)))
        is_fast = self._tokenizer.is_fast
        found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=is_fast, verbose=False)
        result = Tokenized(found["input_ids"], [end for _, end in found["offset_mapping"]] if is_fast else [])
        if self._among(result.ids) != written and is_fast:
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
    def _renamed(self) -> tuple[Tokenizer, str, dict[int, int]]:
        """A tokenizer whose control tokens have a secret prefix, that prefix, and the true ids of its added tokens."""
        settings, prefix = json.loads(self._tokenizer.backend_tokenizer.to_str()), f"<{secrets.token_hex(8)}"
        for token in settings["added_tokens"]:
            token["content"] = prefix * (token["content"] in self._ids) + token["content"]
        tokenizer = Tokenizer.from_str(json.dumps(settings))
        new_ids = {token.content: number for number, token in tokenizer.get_added_tokens_decoder().items()}
        return tokenizer, prefix, {new_ids[each["content"]]: each["id"] for each in settings["added_tokens"]}
