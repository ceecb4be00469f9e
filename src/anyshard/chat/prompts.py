"""Turns text, ids and conversations into prompts that a model can take."""

import numbers
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from anyshard.chat.messages import checked_messages
from anyshard.chat.template import ChatTemplate
from anyshard.chat.tokenizer import Tokenizer
from anyshard.spec.model_spec import TextMetadata

Messages = Sequence[Mapping[str, Any]]
_FIRST_SAMPLE_LENGTH = 1 << 16  # characters of a long text, by which it is first judged


class PromptTooLong(ValueError):
    """The context, or the cache's budget, has no room for a prompt and its answer."""


class ChatTokens(list[int]):
    """A prompt that knows at which of its tokens each message's text starts."""

    def __init__(self, ids: Sequence[int], message_starts: Sequence[int]) -> None:
        super().__init__(ids)
        self.message_starts = message_starts


def is_conversation(value: object) -> bool:
    return isinstance(value, (list, tuple)) and len(value) > 0 and isinstance(value[0], Mapping)


class PromptEncoder:
    """Makes and checks prompts. It needs no weights, so it can refuse one before they load. Any thread may use it."""

    def __init__(self, name: str, text: TextMetadata, tokenizer: Tokenizer | None) -> None:
        self._name, self._context_length, self._vocabulary = name, text.context_length, text.vocabulary
        self.tokenizer, self.rules = tokenizer, text.rules

    @property
    def has_chat_template(self) -> bool:
        return bool(self.tokenizer and self.tokenizer.settings.chat_template)

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise FileNotFoundError(f"{self._name} has no tokenizer files, so it can take only ids, and gives no text")
        return self.tokenizer

    def encode(self, prompt: Any) -> list[int]:
        """Takes a string or ids, and raises ValueError or TypeError if the model cannot answer it."""
        if isinstance(prompt, str):
            self._check_text(prompt)
            return self._checked(self.require_tokenizer().encode(prompt).ids)
        ids = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if not isinstance(ids, (list, tuple, range)) or not all(map(_is_id, ids)):
            raise TypeError(f"a prompt must be a string or a list of ids, not {prompt!r:.80}")
        return self._checked([int(each) for each in ids])

    def encode_chat(self, messages: Messages, system: str | None = None, **variables: Any) -> ChatTokens:
        """`system` is put first, unless the messages start with a system message. The template gets the variables."""
        template, checked = self.chat_template, checked_messages(messages)
        if system is not None and checked[0]["role"] != "system":
            checked.insert(0, {"role": "system", "content": system})
        ids, message_starts = template.encode(checked, variables, self._check_text)
        return ChatTokens(self._checked(ids), message_starts)

    @cached_property
    def chat_template(self) -> ChatTemplate:
        tokenizer = self.require_tokenizer()
        if not self.has_chat_template:
            raise ValueError(f"{self._name} has no chat template: give it a plain prompt")
        return ChatTemplate(tokenizer)

    def token_offsets(self, text: str) -> list[int]:
        """The character at which each token of `encode(text)` starts."""
        if not (spans := self.require_tokenizer().encode(text).spans):
            raise ValueError(f"{self._name}'s tokenizer cannot tell where its tokens start: give the prompt as ids")
        offsets, covered = [], 0
        for start, end in spans:
            offsets.append(min(start, covered) if end else covered)  # a span may leave out its token's space
            covered = max(covered, end)
        return offsets

    def _check_text(self, text: str) -> None:
        """Raises for a text that should not be given to the tokenizer."""
        tokenizer = self.require_tokenizer()
        text.encode()  # which names a lone surrogate, where the tokenizer would only call the input invalid
        # Tokenizing all of a text that is far too long could take gigabytes.
        length = _FIRST_SAMPLE_LENGTH
        while 2 * length < len(text):
            if len(tokenizer.encode(text[:length]).ids) > self._context_length:
                raise PromptTooLong(
                    f"the prompt has far more tokens than the {self._context_length} that the model's context holds"
                )
            length *= 2

    def _checked(self, ids: list[int]) -> list[int]:
        if not ids:
            raise ValueError("the prompt is empty, or the model's tokenizer has no token for anything in it")
        if len(ids) >= self._context_length:
            raise PromptTooLong(
                f"the prompt has {len(ids)} tokens, "
                f"and the model's context holds {self._context_length} with the answer"
            )
        if outside := [each for each in ids if not 0 <= each < self._vocabulary]:
            raise ValueError(f"the prompt has the id {outside[0]}, outside the vocabulary of {self._vocabulary}")
        return ids


def _is_id(value: object) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)
