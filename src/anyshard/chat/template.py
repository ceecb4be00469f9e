"""Renders a conversation through a model's chat template. Many skip what they have no place for, without a word."""

import bisect
import json
import re
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from typing import Any

from anyshard.chat.control_tokens import ControlTokens
from anyshard.chat.messages import Message
from anyshard.chat.rewrites import BY_HARM, REWRITES, Rewrite
from anyshard.chat.tokenizer import Tokenizer

_TOOLS_AS_TEXT = 'Answer with a JSON list of calls, each with a "name" and "arguments". These are the functions:'
_MARK = f"mark{secrets.token_hex(8)}_"  # with a number, it stands for a text, to see whether the template writes that
_MARKS = re.compile(f"{_MARK}([0-9]+)_")


class _Misfit(ValueError):
    """The template refuses some messages, or skips one."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, self._control_tokens = tokenizer, ControlTokens(tokenizer)

    @cached_property
    def writes_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": _MARK, "description": "", "parameters": parameters}}
        try:
            return _MARK in self._render([{"role": "user", "content": "Hello"}], {"tools": [tool]})
        except _Misfit:
            return False

    def encode(
        self, messages: list[Message], variables: dict[str, Any], check_text: Callable[[str], None]
    ) -> tuple[list[int], list[int]]:
        """The prompt's tokens, and the places among them at which a message's text starts.

        The template gets the variables, such as `tools`. `check_text` may refuse the text before it is tokenized.
        """
        if variables.get("tools") and not self.writes_tools:
            messages, variables = _with_tools_as_text(messages, variables["tools"]), variables | {"tools": None}
        messages, outline = self._fit(messages, variables)
        text = self._render(messages, variables)
        check_text(text)
        disguise = self._control_tokens.disguise_for(text)
        hidden = list(map(disguise.of_message, messages)), disguise.of_value(variables)
        disguised = text if hidden == (messages, variables) else self._render(*hidden)
        ids, ends = self._control_tokens.tokenize(text, disguised, disguise)
        return ids, [bisect.bisect_right(ends, start) for start in _starts_of_texts(text, outline)]

    def _fit(self, messages: list[Message], variables: dict[str, Any]) -> tuple[list[Message], str]:
        """The messages, with no more rewrites than the template needs, and their rendering with marks for texts."""

        def attempt(rewrites: Collection[Rewrite]) -> tuple[list[Message], str]:
            rewritten = messages
            for rewrite in filter(rewrites.__contains__, REWRITES):
                rewritten = rewrite(rewritten)
            return rewritten, self._outline(rewritten, variables)

        try:
            return attempt([])
        except _Misfit as misfit:
            try:
                needed, result = set(REWRITES), attempt(REWRITES)
            except _Misfit:
                raise ValueError(f"the model's chat template refuses these messages: {misfit}") from None
        for rewrite in BY_HARM:
            try:
                needed, result = needed - {rewrite}, attempt(needed - {rewrite})
            except _Misfit:
                continue
        return result

    def _outline(self, messages: list[Message], variables: dict[str, Any]) -> str:
        """Renders the messages with a mark for each text and each call, and raises unless all come out."""
        roles: list[str] = []

        def mark(message: Message) -> str:
            roles.append(message["role"])
            return f"{_MARK}{len(roles) - 1}_"

        marked = list(map(dict, messages))
        for message in marked:
            message["content"] = message["content"] and mark(message)
            if calls := message.get("tool_calls"):
                message["tool_calls"] = [
                    each | {"function": each["function"] | {"name": mark(message)}} for each in calls
                ]
        outline = self._render(marked, variables)
        if skipped := set(range(len(roles))) - set(map(int, _MARKS.findall(outline))):
            raise _Misfit(f"it leaves out a message of the {roles[min(skipped)]}")
        return outline

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        try:
            return self._tokenizer.render(messages, **variables)
        except Exception as error:  # a template may raise anything
            raise _Misfit(str(error)) from None


def _with_tools_as_text(messages: list[Message], tools: Sequence[dict[str, Any]]) -> list[Message]:
    functions = [json.dumps(each["function"], ensure_ascii=False) for each in tools]
    first, *others = messages
    return [first | {"content": "\n".join([_TOOLS_AS_TEXT, *functions, "", first["content"]])}, *others]


def _starts_of_texts(text: str, outline: str) -> Iterator[int]:
    """Finds in turn what the template has written between the marks of the outline."""
    position = 0
    for written in _MARKS.split(outline)[:-1:2]:
        if (start := text.find(written, position)) < 0:
            return
        position = start + len(written)
        yield position
